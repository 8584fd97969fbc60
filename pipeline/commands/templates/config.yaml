# Any key can be replaced on the command line, as in: grpo train config.yaml trl.max_steps=30
model: HuggingFaceTB/SmolLM2-135M-Instruct # a Hub id or a folder
output_dir: runs/first

data:
  train: train.jsonl # or CSV, Parquet, xlsx, a Hub id, ...
  eval: eval.jsonl # held out: measured, never trained on
  prompt_column: question # the other columns reach the rewards
  system_prompt: Reply with only the final number.

rewards:
  - {fn: correctness, weight: 2.0} # built in; compares with the column `answer`
  - {fn: "my_rewards.py:brevity", weight: 0.25, only_if: correctness} # yours; a quick wrong guess earns nothing

lora: {r: 16, lora_alpha: 32, target_modules: all-linear} # peft.LoraConfig; remove it to train every weight

trl: # trl.GRPOConfig
  learning_rate: 3e-4
  num_generations: 8
  temperature: 0.7
  max_completion_length: 36
  max_steps: 14
  save_steps: 4
  save_total_limit: 2

rollout: {completions_per_step: 32}
learners: {micro_batch_tokens: 256} # spares a laptop's memory; remove it on a GPU
