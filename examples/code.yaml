# Trains a model to write short Python functions, which are scored by their tests in a sandbox. It is meant for a GPU.
# Run it with: grpo train examples/code.yaml
model: Qwen/Qwen2.5-Coder-0.5B-Instruct
output_dir: runs/code

data:
  train: functions/train.jsonl # the column `solution` is used only by: grpo score examples/code.yaml --audit
  eval_fraction: 0.25
  system_prompt: Reply with one Python code block and nothing else.

rewards:
  - {fn: code, weight: 2.0} # the share of the row's `tests` that pass
  - {fn: length, weight: 0.25, only_if: code, args: {max_tokens: 96, margin: 96}}

lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

trl:
  learning_rate: 5e-5
  num_generations: 8
  max_completion_length: 192
  max_steps: 30
  eval_steps: 10
  save_steps: 10
  save_total_limit: 2

rollout: {completions_per_step: 32, resample: 2} # redraws tasks that are always or never solved, which teach nothing
