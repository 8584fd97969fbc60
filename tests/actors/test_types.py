import pickle

import torch

from actors.types import Completion, Prompt, Sample


def test_a_completion_reaches_the_learner_with_the_bits_that_were_sampled():
    logprobs = torch.tensor([-1e-9, -0.1, -31.7]).tolist()
    sampled = Completion(Prompt((1,)), (0, 70_000, 262_143), tuple(logprobs), (True, False, True), "length")
    packed = pickle.loads(pickle.dumps(sampled.packed()))
    assert Sample(packed, 0.0).loss_tokens == Sample(sampled, 0.0).loss_tokens == 2
    assert packed.unpacked() == sampled
    assert torch.tensor(packed.unpacked().loss_mask).dtype == torch.bool
