# Teaches a thinking model to think briefly and still answer correctly. It is meant for a GPU.
# Run it with: grpo train examples/thinking.yaml
model: Qwen/Qwen3-0.6B
output_dir: runs/thinking

data:
  train: arithmetic/train.jsonl
  eval: arithmetic/eval.jsonl
  prompt_column: question
  system_prompt: Think briefly, then reply with only the final number.

rewards:
  - {fn: correctness, weight: 2.0} # reads the answer after </think>
  - {fn: thinking, weight: 0.5, args: {max_tokens: 96, margin: 288}}
  - {fn: repetition, weight: 0.25}

lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

trl:
  chat_template_kwargs: {enable_thinking: true}
  learning_rate: 5e-5
  num_generations: 8
  max_completion_length: 512
  max_steps: 60
  eval_steps: 20
  save_steps: 20
  save_total_limit: 2

rollout: {completions_per_step: 32}
