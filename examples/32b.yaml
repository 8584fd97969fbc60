# Trains every weight of a 32B model on competition maths, on 4 nodes that each have 8 GPUs of 80 GB.
# The plan divides the GPUs. See it with: grpo check examples/32b.yaml --gpus 8x80 --nodes 4
# Start the nodes first, and submit it as docs/cluster.md shows, with GRPO_OUTPUT_ROOT on storage that they share.
# For a mixture of experts on the same nodes, add model=Qwen/Qwen3-30B-A3B.
model: Qwen/Qwen3-32B
output_dir: runs/32b

data:
  # The problems of DAPO-Math-17k (ByteDance Seed and Tsinghua AIR), as prepared by Hugging Face's Open R1.
  train: {path: open-r1/DAPO-Math-17k-Processed, subset: en, split: train}
  eval_fraction: 0.02
  max_prompt_tokens: 1024
  system_prompt: Work the problem out step by step, and put the final answer in \boxed{}.

rewards:
  - {fn: correctness, args: {column: solution}}

trl:
  chat_template_kwargs: {enable_thinking: true}
  learning_rate: 1e-6
  lr_scheduler_type: constant_with_warmup
  warmup_steps: 10
  epsilon_high: 0.28
  num_generations: 16
  max_completion_length: 16384
  max_steps: 300
  eval_steps: 20
  save_steps: 20
  save_total_limit: 2 # a checkpoint takes 393 GB

rollout: {completions_per_step: 512}
