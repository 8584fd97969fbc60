# Runs sixteen trials on the quickstart's task, on a laptop's CPU. The weak ones are stopped early.
# Run it with: grpo-tune examples/sweep.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/sweep

data:
  train: arithmetic/train.jsonl
  eval: arithmetic/eval.jsonl
  prompt_column: question
  system_prompt: Reply with only the final number.

rewards:
  - {fn: correctness, weight: 2.0}
  - {fn: length, name: finished, weight: 0.5, args: {max_tokens: 23, margin: 0}}
  - {fn: length, name: brevity, weight: 0.25, args: {max_tokens: 16, margin: 8}}

lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

trl:
  lr_scheduler_type: constant # so that a higher max_steps takes the leaders further
  max_completion_length: 24
  max_steps: 16

rollout: {completions_per_step: 32}
learners: {micro_batch_tokens: 256}

tune:
  metric: eval/rewards/correctness
  space:
    beta: [0.0, 0.04]
    num_generations: [4, 8]
    learning_rate: [1e-6, 1e-5, 1e-4, 7e-4]
