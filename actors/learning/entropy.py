"""TRL's entropy bonus and `top_entropy_quantile`, over a whole step. TRL takes both over each micro-batch."""

import json
import math

import numpy as np
import torch
from accelerate.utils import gather_object

from actors.learning.config import LearnerOptions

STATE_FILE = "entropy_ctrl_state.json"  # as in TRL
_ROUNDING = 1e-5  # of an entropy. Tokens with the same prefix tie, but in different passes their low bits differ.


class EntropyBonus:
    """The coefficient of the bonus. If it is adaptive, it follows the entropy of each step."""

    def __init__(self, options: LearnerOptions) -> None:
        self._options = options
        self.coefficient = options.entropy_coef
        self._last_entropy = math.inf

    @property
    def weight(self) -> float:
        """In the next step's loss. An adaptive bonus applies only while the entropy is at most its target."""
        is_off = self._options.use_adaptive_entropy and not self._last_entropy <= self._options.entropy_target
        return 0.0 if is_off else self.coefficient

    def observe(self, entropy: float) -> None:
        options, self._last_entropy = self._options, entropy
        if not options.use_adaptive_entropy:
            return
        if entropy <= options.entropy_target:
            self.coefficient = min(self.coefficient + options.entropy_coef_delta, options.entropy_coef_max)
        else:
            self.coefficient = max(self.coefficient - options.entropy_coef_delta, options.entropy_coef_min)

    def state(self) -> bytes:
        return json.dumps({"entropy_coef": self.coefficient, "last_world_entropy": self._last_entropy}).encode()

    def restore(self, state: bytes) -> None:
        saved = json.loads(state)
        self.coefficient, self._last_entropy = saved["entropy_coef"], saved["last_world_entropy"]


def least_high_entropy(entropies: torch.Tensor, share: float) -> float:
    """A collective. The entropy from which a token is in the top `share` of all ranks' `entropies`."""
    of_all = np.concatenate(gather_object([entropies.cpu().numpy()]))
    if not len(of_all):
        return math.inf
    threshold = float(np.quantile(of_all, 1 - share))
    return threshold - _ROUNDING * abs(threshold)
