# Trains an adapter on a 4-bit base model, with an 8-bit optimiser. It needs the extra `qlora`.
# Run it with: grpo train examples/qlora.yaml
model: HuggingFaceTB/SmolLM2-360M-Instruct
output_dir: runs/qlora

data:
  train: arithmetic/train.jsonl
  eval: arithmetic/eval.jsonl
  prompt_column: question
  system_prompt: Reply with only the final number.

rewards:
  - {fn: correctness, weight: 2.0}
  - {fn: length, weight: 0.5, args: {max_tokens: 4, margin: 20}}

lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

trl:
  model_init_kwargs:
    quantization_config: # on a GPU, add bnb_4bit_compute_dtype: bfloat16
      load_in_4bit: true
      bnb_4bit_quant_type: nf4
      bnb_4bit_use_double_quant: true
  optim: adamw_8bit
  learning_rate: 4e-4
  num_generations: 8
  max_completion_length: 24
  max_steps: 14
  save_steps: 4
  save_total_limit: 2

rollout: {completions_per_step: 32}
