# Trains a model on one-step word problems with sums and differences. It takes minutes on a laptop's CPU.
# Run it with: make quickstart
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/quickstart

data:
  train: arithmetic/train.jsonl # generated from templates; it shares no calculation with eval.jsonl
  eval: arithmetic/eval.jsonl
  prompt_column: question
  system_prompt: Reply with only the final number.

rewards:
  - {fn: correctness} # the only reward, because a reward for brevity would pay for a quick guess

lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

trl:
  learning_rate: 3e-4
  num_generations: 8
  temperature: 0.7 # at 1, such a small model rarely samples a right answer
  max_completion_length: 36
  max_steps: 14
  save_steps: 4
  save_total_limit: 2

rollout: {completions_per_step: 32}
learners: {micro_batch_tokens: 256} # about one group per forward pass, to save memory on a laptop
