# Trains every weight of an 8B model on competition maths, on one node with 8 GPUs of 80 GB.
# The plan divides the GPUs. See it with: grpo check examples/8b.yaml --gpus 8x80
# Run it with: grpo train examples/8b.yaml
model: Qwen/Qwen3-8B
output_dir: runs/8b

data:
  # The problems of DAPO-Math-17k (ByteDance Seed and Tsinghua AIR), as prepared by Hugging Face's Open R1.
  train: {path: open-r1/DAPO-Math-17k-Processed, subset: en, split: train}
  eval_fraction: 0.02
  max_prompt_tokens: 1024
  system_prompt: Work the problem out step by step, and put the final answer in \boxed{}.

rewards:
  - {fn: correctness, args: {column: solution}}

trl:
  chat_template_kwargs: {enable_thinking: false} # thinking would need several times as many tokens
  learning_rate: 1e-6
  lr_scheduler_type: constant_with_warmup
  warmup_steps: 10
  epsilon_high: 0.28
  num_generations: 8
  max_completion_length: 4096
  max_steps: 500
  eval_steps: 25
  save_steps: 25
  save_total_limit: 2 # a checkpoint takes 98 GB

rollout: {completions_per_step: 256}
