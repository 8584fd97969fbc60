from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actors.kernels.prefix_tree import PrefixTree
from actors.kernels.varlen import VarlenTree
from tests.actors.kernels.plain_varlen import varlen_on_the_cpu

RUNS = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 60)), min_size=1, max_size=4)
SEQUENCES = st.lists(RUNS.map(lambda runs: tuple(id for id, n in runs for _ in range(n))), min_size=1, max_size=8)
MODULE = SimpleNamespace(config=SimpleNamespace(_attn_implementation="sdpa"))


@pytest.mark.parametrize("kind", [PrefixTree, VarlenTree])
@given(SEQUENCES, st.none() | st.integers(1, 100))
def test_every_beginning_is_one_node_which_attends_as_in_its_own_sequence(kind, sequences, window):
    tree = kind(sequences, torch.device("cpu"))
    nodes = tree.ids.size(1)
    assert nodes == len({sequence[: end + 1] for sequence in sequences for end in range(len(sequence))})
    torch.manual_seed(0)
    states = torch.randn(1, 4, nodes, 8), torch.randn(1, 2, nodes, 8), torch.randn(1, 2, nodes, 8)
    with varlen_on_the_cpu():
        attended = tree.attend(MODULE, *states, scaling=0.3, sliding_window=window)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tuple(tree.ids[0, path].tolist()) == sequence
        assert tree.positions[0, path].tolist() == list(range(len(sequence)))
        mask = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or len(path)))
        alone = torch.nn.functional.scaled_dot_product_attention(
            *(each[:, :, path] for each in states), mask, scale=0.3, enable_gqa=True
        )
        torch.testing.assert_close(attended[:, path], alone.transpose(1, 2), rtol=1e-4, atol=1e-5)
