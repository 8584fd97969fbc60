"""The plan's memory for a learner, against torch's trackers on fake tensors."""

import pytest

from pipeline.commands.planning import described_hardware
from tests.pipeline.sizing.published import LORA, planned, save_config
from tests.pipeline.sizing.tracker import peak_bytes


def ratio(folder, lora, count, tokens, recomputes=True):
    keys = [f"learners={{count: {count}, strategy: fsdp, micro_batch_tokens: {tokens}}}", *[LORA] * lora]
    keys += [f"trl.gradient_checkpointing={recomputes}", f"trl.max_completion_length={min(4096, tokens - 100)}"]
    learners = planned(folder, described_hardware("8x2000", 4), *keys).layout.learners
    estimated = sum(learners.memory.values())
    counted = peak_bytes(folder, learners.model.shape.adapter, count, tokens, recomputes)
    print(f"{estimated / 1e9:.2f} GB estimated, {counted / 1e9:.2f} GB counted: {estimated / counted:.3f}")
    return estimated / counted


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "lora", "count", "tokens"),
    [
        ("1.5B", True, 1, 8192),
        ("1.5B", True, 2, 16384),
        ("1.5B", False, 1, 8192),
        ("1.5B", False, 2, 16384),
        ("8B", True, 1, 8192),
        ("8B", True, 4, 16384),
        ("8B", False, 4, 16384),
        ("32B", True, 4, 16384),
        ("32B", False, 16, 16384),
        ("30B-A3B", True, 4, 16384),
        ("30B-A3B", False, 16, 16384),
    ],
)
def test_published_models_get_no_less_than_they_need_and_at_most_a_quarter_more(project, name, lora, count, tokens):
    assert 1 <= ratio(save_config(name, project / "model"), lora, count, tokens) <= 1.25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lora", "count", "tokens", "recomputes"),
    [
        ("1.5B", True, 1, 32768, True),
        ("1.5B", False, 1, 8192, True),
        ("8B", False, 4, 8192, True),
        ("8B", True, 1, 16384, False),
        ("32B", False, 16, 1024, True),
        ("32B", True, 4, 32768, True),
        ("30B-A3B", False, 16, 32768, True),
        ("30B-A3B", True, 4, 8192, True),
    ],
)
def test_so_do_three_of_their_layers_wherever_the_peak_falls(project, name, lora, count, tokens, recomputes):
    folder = save_config(name, project / "model", num_hidden_layers=3)
    assert 1 <= ratio(folder, lora, count, tokens, recomputes) <= 1.25
