model: base
data:
  train: train.jsonl
  eval: eval.jsonl
  prompt_column: question
  chat: true
rewards:
- fn: mine.py:letters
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
rollout:
  completions_per_step: 8
output_dir: sweep
tune:
  metric: eval/rewards/letters
  early_stopping: none
  trials: 2
  space:
    learning_rate:
    - 0.001
    - 0.01
    - 0.1
