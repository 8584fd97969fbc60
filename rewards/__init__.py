"""Reward functions. Each is a plain TRL reward function that takes text or chat completions and needs no Ray."""

# Imports in this package are relative, so that it can be loaded under another name beside a user's own rewards.py.
from ._correctness import correctness
from ._format import incremental_format, soft_format, strict_format
from ._length import length

__all__ = ["correctness", "incremental_format", "length", "soft_format", "strict_format"]
