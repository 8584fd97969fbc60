# Trains a model to give worked answers to OpenAI's GSM8K maths problems. It is meant for GPUs, where `engine: auto`
# chooses vLLM. Run it with: grpo train examples/gsm8k.yaml
model: Qwen/Qwen2.5-1.5B-Instruct
output_dir: runs/gsm8k

data:
  train: {path: openai/gsm8k, subset: main, split: train}
  eval: {path: openai/gsm8k, subset: main, split: test}
  max_eval_prompts: 256
  prompt_column: question
  system_prompt: |-
    Work the problem out step by step, then give the final number alone. Use exactly this form:
    <reasoning>
    your working
    </reasoning>
    <answer>
    the number
    </answer>

rewards:
  - {fn: correctness, weight: 2.0}
  - {fn: strict_format, weight: 0.5}
  - {fn: incremental_format, weight: 0.5} # partial credit gives a signal before the format is right

lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

trl:
  learning_rate: 2e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.05
  beta: 0.04
  num_generations: 8
  max_completion_length: 512
  max_steps: 500
  eval_steps: 50
  save_steps: 50
  save_total_limit: 3

rollout: {completions_per_step: 64}
generators: {engine: auto}
