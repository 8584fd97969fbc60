"""Loading and saving the policy. torch and transformers are imported only when a function needs them.

- `loading`: `ModelSource` says where the policy starts, and `load_base` and `load_adapter` load it.
- `quantization`: the options of a 4-bit base model.
- `saving`: writes a model with all its weights and accompanying files.
- `tokenizer`: pickles a tokenizer for the actors.
- `weight_files`: reads shapes and fingerprints without loading the weights.
"""
