"""Faster ways to compute what transformers, peft and TRL compute.

- `paths`: which forward pass a model takes, and why.
- `prefix_tree`: a forward pass that computes a shared prompt only once, and `varlen`: its attention on a GPU.
- `shared_kv_cache`: decoding with one copy of each prompt's keys and values.
- `cpu_linear`, `cpu_head`: frozen linear layers, LoRA layers and the output head on a CPU.
"""
