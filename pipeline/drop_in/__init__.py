"""`GRPOConfig` and `GRPOTrainer`: TRL's interface over the pipeline. docs/from-trl.md lists what differs.

- `arguments`, `trainer`: the two classes that a script imports.
- `training`: one call of `train`.
- `to_config`: turns the script's datasets, options and rewards into a config.
- `datasets`: the script's datasets, as sources of a config.
- `user_model`, `model_io`: the script's model, and how the workers get it.
- `callbacks`: transformers' callbacks, and the logs that they get.
- `output_dir`: the run folder as TRL scripts expect it.
- `best`: the run's best checkpoint, under TRL's names.
- `local_copies`: folders on this machine for an `output_dir` that is a URI.
- `hub`: pushes the model to the Hugging Face Hub.
- `unsloth/`: `FastLanguageModel`, and Unsloth's other calls.
"""
