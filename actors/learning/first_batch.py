"""The first batch was sampled with the learner's own weights, so the two must give it the same probabilities."""

import torch
from accelerate.utils import gather_object

from actors.errors import RunError
from actors.learning.config import LearnerSpec

_ROUNDING = 3  # times the gap that is allowed in float32
_LARGEST_GAP = 2.0  # rounding can send a token to other experts, and a few such tokens must not decide


def check_agreement(gaps: torch.Tensor, spec: LearnerSpec) -> None:
    """Every rank must call this. `gaps` are this rank's log-probabilities minus the sampler's."""
    assert spec.max_sampler_gap is not None
    parts = gather_object([(gaps.abs().clamp(max=_LARGEST_GAP).sum().item(), len(gaps))])
    gap = sum(total for total, _ in parts) / max(1, sum(tokens for _, tokens in parts))
    dtypes = {spec.generator_dtype, spec.options.model_init_kwargs.dtype}
    rounds = spec.on_gpu or spec.source.quantization or dtypes != {"float32"}
    if gap > spec.max_sampler_gap * (_ROUNDING if rounds else 1):
        raise RunError(
            f"the sampler and the learner compute different models: with the same weights, their log-probabilities "
            f"differ by {gap:.2g} or more per token. No update was made. Try generators.engine=transformers, or "
            "trl.model_init_kwargs.attn_implementation=eager. To train all the same, raise health.max_sampler_gap."
        )
