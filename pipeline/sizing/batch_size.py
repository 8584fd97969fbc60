"""How much a step samples and trains on."""

from dataclasses import dataclass

# Memory has to hold completions at their limit. Time is estimated with this share of the limit as their mean length.
_MEAN_LENGTH = 0.5


@dataclass(frozen=True)
class BatchSize:
    completions: int
    group: int  # completions for each prompt
    mean_prompt: float  # in tokens, as are the rest
    longest_prompt: int
    longest_completion: int

    @property
    def groups(self) -> int:
        return max(1, self.completions // self.group)

    @property
    def longest(self) -> int:
        return self.longest_prompt + self.longest_completion

    @property
    def mean_completion(self) -> float:
        return _MEAN_LENGTH * self.longest_completion

    @property
    def most_tokens(self) -> float:
        """With each prompt counted once."""
        return self.groups * self.mean_prompt + self.completions * self.longest_completion
