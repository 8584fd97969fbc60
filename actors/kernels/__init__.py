"""Faster ways to compute what transformers, peft and TRL compute.

- `prefix_tree`: a forward pass that computes a shared prompt only once.
- `shared_kv_cache`: decoding with one copy of each prompt's keys and values.
- `cpu_linear`, `cpu_head`: frozen linear layers, LoRA layers and the output head on a CPU.
"""
