"""Loading and saving the policy. Only `deferred`, `merging` and `tensor_files` import torch before it is needed.

- `loading`: `ModelSource` says where the policy starts, and `load_base` and `load_adapter` load it.
- `deferred`: builds a model without its weights, and later reads only the parts of them that one rank keeps.
- `freezing`: finds the weights that the config's `freeze` names.
- `merging`: merges an adapter into its base model.
- `quantization`: the options of a 4-bit base model.
- `saving`: writes a model with all its weights and accompanying files.
- `tensor_files`: reads rows of stored tensors, and writes safetensors, on a disk or in an object store.
- `tokenizer`: pickles a tokenizer for the actors.
- `weight_files`: reads shapes and fingerprints without loading the weights.
"""
