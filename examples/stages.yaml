# Trains the answer's format first, and its correctness afterwards. It runs on a CPU.
# Run it with: grpo train examples/stages.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/stages

data:
  train: arithmetic/train.jsonl
  eval: arithmetic/eval.jsonl
  prompt_column: question
  system_prompt: Reply with only the final number.

rewards: # evaluation uses these rewards in every stage
  - {fn: correctness, weight: 2.0}
  - {fn: regex, name: bare_number, weight: 0.5, args: {wanted: '\A\s*\d+\s*\Z'}}

stages:
  - steps: 6
    rewards:
      - bare_number
      - {fn: length, args: {max_tokens: 4, margin: 20}} # partial credit on the way to a bare number
    weights: {bare_number: 1.0}
  - steps: 10 # this stage trains on the top-level rewards

lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

trl:
  learning_rate: 4e-4
  num_generations: 8
  max_completion_length: 24
  eval_steps: 6
  save_steps: 4
  save_total_limit: 2

rollout: {completions_per_step: 32, resample: 1} # draws once more for each group whose rewards are all equal
learners: {micro_batch_tokens: 256}
