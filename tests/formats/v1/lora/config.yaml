model: /project/base
output_dir: /project/lora
data:
  train:
    path: /project/train.jsonl
    subset: null
    split: null
    sheet: null
    encoding: null
  eval:
    path: /project/eval.jsonl
    subset: null
    split: null
    sheet: null
    encoding: null
  eval_fraction: null
  prompt_column: question
  system_prompt: null
  few_shot: null
  chat: true
  max_prompt_tokens: null
  max_eval_prompts: null
rewards:
- fn: /project/mine.py:letters
  name: letters
  weight: 1.0
  args: {}
  timeout_s: 60.0
  groupwise: false
  stateful: false
  only_if: null
  clip: null
  eval_only: false
- fn: correctness
  name: correctness
  weight: 2.0
  args: {}
  timeout_s: 60.0
  groupwise: false
  stateful: false
  only_if: null
  clip: null
  eval_only: false
- fn: judge
  name: judge
  weight: 1.0
  args:
    model: m
    base_url: http://127.0.0.1:38853/v1
    rubric: Is it {answer}?
  timeout_s: 60.0
  groupwise: false
  stateful: false
  only_if: null
  clip: null
  eval_only: false
- fn: /project/mine.py:calls
  name: calls
  weight: 1.0
  args: {}
  timeout_s: 60.0
  groupwise: false
  stateful: true
  only_if: null
  clip: null
  eval_only: false
lora:
  r: 2
  lora_alpha: 4
  target_modules: null
  lora_dropout: 0.0
trl:
  seed: 42
  full_determinism: false
  num_generations: 4
  max_completion_length: 6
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
    quantization_config: null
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
  max_steps: 2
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
  num_completions_to_print: null
  disable_tqdm: false
  report_to: none
  run_name: null
  project: null
stages: []
rollout:
  completions_per_step: 8
  max_staleness: null
  resample: 0
generators:
  accelerator_type: null
  labels: {}
  count: 1
  engine: auto
  dtype: auto
  tensor_parallel: 1
  gpu_memory_utilization: null
  max_model_len: null
  vllm_args: {}
  chunk_size: 32
  timeout_s: 900.0
reward_pool:
  accelerator_type: null
  labels: {}
  min_workers: null
  max_workers: null
  cpus_per_worker: null
  max_memory_gb: null
  idle_timeout_s: 30.0
  max_async_calls: 256
judge_generators:
  accelerator_type: null
  labels: {}
  count: 1
  engine: auto
  dtype: auto
  tensor_parallel: 1
  gpu_memory_utilization: null
  max_model_len: null
  vllm_args: {}
  chunk_size: 32
  timeout_s: 900.0
learners:
  accelerator_type: null
  labels: {}
  count: 1
  strategy: ddp
  micro_batch_tokens: null
coordinator:
  accelerator_type: null
  labels: {}
  max_restarts: 5
health:
  reward_std: warn
  kl: warn
  flat_reward: warn
  identical: warn
  cut_off: warn
  constant_reward: warn
  failing_reward: stop
  held_out: warn
  sampler: warn
  min_reward_std: 0.001
  max_kl: 0.5
  flat_steps: 50
  max_cut_off: 0.7
  max_sampler_gap: 0.1
tune: null
run:
  format_version: 1
  id: 08b0aea96e9a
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
  files:
    /project/mine.py: reward_files/mine.py
