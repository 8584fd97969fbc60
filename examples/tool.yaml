# Teaches a model to look up a guest's room with a tool, and to report it. It takes minutes on a laptop's CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/tool

# SmolLM2's own template cannot write a tool call. A model that was made for tools needs no such section.
tokenizer: {chat_template: rooms/tools.jinja, response_template: qwen3}

tools: ["rooms/hotel.py:lookup"]

data:
  train: rooms/train.jsonl # generated from a list of names; it shares none with eval.jsonl
  eval: rooms/eval.jsonl
  prompt_column: question
  system_prompt: Call lookup, then give the room.
  few_shot:
    - {role: user, content: "Which room is Anna in?"}
    - {role: assistant, tool_calls: [{type: function, function: {name: lookup, arguments: {name: Anna}}}]}
    - {role: tool, name: lookup, content: "313"}
    - {role: assistant, content: Anna is in room 313.}

rewards:
  - {fn: correctness} # reads the last turn

lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

trl:
  learning_rate: 4e-4
  num_generations: 8
  temperature: 0.7
  max_completion_length: 64 # the tool's tokens count too
  max_tool_calling_iterations: 1
  max_steps: 8

rollout: {completions_per_step: 32}
learners: {micro_batch_tokens: 512}
