# Teaches a model to deliver a parcel in an environment: it has to look up the room, and then go there.
# The environment writes each task and scores it, so there is no `rewards` section.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/environment

tokenizer: {chat_template: rooms/tools.jinja, response_template: qwen3}

environment: "rooms/hotel.py:Reception"

data:
  train: rooms/train.jsonl # `reset` gets the columns of each row
  eval: rooms/eval.jsonl
  system_prompt: Call lookup, then call deliver with the room.
  few_shot:
    - {role: user, content: Bring the parcel to Anna.}
    - {role: assistant, tool_calls: [{type: function, function: {name: lookup, arguments: {name: Anna}}}]}
    - {role: tool, name: lookup, content: "313"}
    - {role: assistant, tool_calls: [{type: function, function: {name: deliver, arguments: {room: 313}}}]}
    - {role: tool, name: deliver, content: Delivered.}
    - {role: assistant, content: Done.}

lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

trl:
  learning_rate: 4e-4
  num_generations: 8
  temperature: 0.7
  max_completion_length: 112
  max_tool_calling_iterations: 2
  max_steps: 8

rollout: {completions_per_step: 32}
learners: {micro_batch_tokens: 512}
