"""`GRPOConfig` and `GRPOTrainer`: TRL's interface over the pipeline. docs/from-trl.md lists what differs."""
