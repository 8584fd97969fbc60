# The settings of trial-002, which leads this sweep. Run it with: grpo train best.yaml
model: /project/base
data:
  train:
    path: /project/train.jsonl
  eval:
    path: /project/eval.jsonl
  prompt_column: question
  chat: true
rewards:
- fn: /project/mine.py:letters
- fn: correctness
  weight: 2.0
lora:
  r: 2
  lora_alpha: 4
trl:
  num_generations: 4
  max_completion_length: 6
  max_steps: 2
  learning_rate: 0.01
  eval_steps: 1
  save_steps: 1
  save_total_limit: 1
rollout:
  completions_per_step: 8
output_dir: /project/sweep/best
