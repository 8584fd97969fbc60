"""Unsloth's calls, as a thin layer over transformers, peft and bitsandbytes. docs/from-unsloth.md lists what differs.

- `models`: `FastLanguageModel`, which loads a model and gives it an adapter.
- `generation`, `saving`: the methods that Unsloth adds to a model.
- `sft`: TRL's `SFTTrainer` with the older arguments that Unsloth keeps, for a warm-up before GRPO.
- `code_tools`: the helpers with which a script's reward runs the code that the model wrote.
"""
