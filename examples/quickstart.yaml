# One-step sums and differences in words. Runs on a laptop's CPU in minutes: make quickstart
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/quickstart

data:
  train: arithmetic/train.jsonl # made from templates; no calculation in eval.jsonl is in train.jsonl
  eval: arithmetic/eval.jsonl
  prompt_column: question
  system_prompt: Reply with only the final number.

rewards:
  - {fn: correctness} # alone, because a reward for being short would pay for a quick guess

lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

trl:
  learning_rate: 3e-4
  num_generations: 8
  temperature: 0.7 # at 1, few of so small a model's samples are right
  max_completion_length: 36
  max_steps: 14
  save_steps: 4
  save_total_limit: 2

rollout: {completions_per_step: 32}
learners: {micro_batch_tokens: 256} # one group a pass, to spare a laptop's memory
