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
- fn: judge
  args:
    model: m
    base_url: http://127.0.0.1:38853/v1
    rubric: Is it {answer}?
- fn: mine.py:calls
  stateful: true
lora:
  r: 2
  lora_alpha: 4
trl:
  num_generations: 4
  max_completion_length: 6
  max_steps: 2
  learning_rate: 0.01
rollout:
  completions_per_step: 8
output_dir: lora
