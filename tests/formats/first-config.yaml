model: MODEL
output_dir: PROJECT/run
data:
  train:
    path: PROJECT/train.jsonl
    subset: null
    split: null
  eval:
    path: PROJECT/eval.jsonl
    subset: null
    split: null
  prompt_column: question
  system_prompt: null
  chat: true
  max_prompt_tokens: null
  max_eval_prompts: null
rewards:
- fn: PROJECT/mine.py:letters
  name: letters
  weight: 1.0
  args: {}
  timeout_s: 60.0
  groupwise: false
- fn: correctness
  name: correctness
  weight: 2.0
  args: {}
  timeout_s: 60.0
  groupwise: false
lora:
  r: 4
  lora_alpha: 8
  target_modules: null
  lora_dropout: 0.0
trl:
  seed: 42
  full_determinism: false
  num_generations: 4
  max_completion_length: 8
  temperature: 1.0
  loss_type: dapo
  beta: 0.0
  use_bias_correction_kl: true
  num_iterations: 1
  epsilon: 0.2
  epsilon_high: null
  delta: null
  importance_sampling_level: token
  off_policy_mask_threshold: null
  router_aux_loss_coef: null
  sapo_temperature_neg: 1.05
  sapo_temperature_pos: 1.0
  vespo_k_pos: 2.0
  vespo_lambda_pos: 3.0
  vespo_k_neg: 3.0
  vespo_lambda_neg: 2.0
  vllm_importance_sampling_correction: true
  vllm_importance_sampling_mode: token_truncate
  vllm_importance_sampling_clip_max: 3.0
  vllm_importance_sampling_clip_min: null
  learning_rate: 0.01
  lr_scheduler_type: linear
  lr_scheduler_kwargs: null
  warmup_steps: 0
  optim: adamw_torch_fused
  optim_args: null
  weight_decay: 0.0
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_epsilon: 1.0e-08
  max_grad_norm: 1.0
  model_init_kwargs:
    dtype: float32
    attn_implementation: null
    revision: null
  trust_remote_code: false
  bf16: null
  fp16: false
  tf32: null
  cast_lm_head_to_fp32: false
  gradient_checkpointing: null
  gradient_checkpointing_kwargs: null
  ddp_find_unused_parameters: null
  ddp_bucket_cap_mb: null
  ddp_timeout: 1800
  max_steps: 4
  num_train_epochs: 3.0
  shuffle_dataset: true
  data_seed: null
  chat_template_kwargs: null
  scale_rewards: group
  multi_objective_aggregation: sum_then_normalize
  mask_truncated_completions: false
  eval_strategy: steps
  eval_steps: null
  eval_on_start: true
  num_generations_eval: null
  save_strategy: steps
  save_steps: 500
  save_total_limit: null
  logging_steps: 1
  log_completions: true
  disable_tqdm: false
  report_to: none
  run_name: null
  project: null
rollout:
  completions_per_step: 16
  max_staleness: null
generators:
  count: 1
  engine: auto
  dtype: auto
  tensor_parallel: 1
  gpu_memory_utilization: null
  max_model_len: null
  vllm_args: {}
  chunk_size: 32
reward_pool:
  min_workers: null
  max_workers: null
learners:
  count: 1
  strategy: ddp
  micro_batch_tokens: null
tune: null
run:
  format_version: 1
  id: 03f82a6a3d4b
  attempt: 1
  data_hash: 63bb18d56482a6d10a31b0082f5d6e394824226b303d075661bb0add745351ad
  packages:
    ray-grpo: 0.1.0
    ray: 2.61.0
    torch: 2.13.0+cpu
    transformers: 5.19.0
    trl: 1.20.0
    peft: 0.22.0
    accelerate: 1.16.0
    datasets: 5.2.0
