"""The tokens that a token was sampled from, over which the learner normalises its log-probability."""

import numpy as np
from numpy.typing import NDArray


def candidate_set(ids: NDArray[np.integer], logprobs: NDArray[np.float32]) -> tuple[NDArray[np.integer], float]:
    """From the sampled token and then the likeliest ones, returns the candidates and the sampled one's log-probability.

    If there were more candidates than are listed, that probability is conditional on the list, as the learner's is.
    """
    is_candidate = logprobs > -np.inf
    is_candidate[1:] &= ids[1:] != ids[0]
    return ids[is_candidate], float(logprobs[0] - np.log(np.exp(logprobs[is_candidate]).sum()))
