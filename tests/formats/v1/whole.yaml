model: base
data:
  train: joined.csv
  eval: eval.jsonl
  prompt_column: question
  chat: true
rewards:
- fn: mine.py:letters
- fn: correctness
  weight: 2.0
lora: null
trl:
  num_generations: 4
  max_completion_length: 6
  max_steps: 2
  learning_rate: 0.01
rollout:
  completions_per_step: 8
output_dir: whole
