from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from actors.kernels.prefix_tree import PrefixTree

RUNS = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 60)), min_size=1, max_size=4)
SEQUENCES = st.lists(RUNS.map(lambda runs: tuple(id for id, n in runs for _ in range(n))), min_size=1, max_size=8)
MODULE = SimpleNamespace(config=SimpleNamespace(_attn_implementation="sdpa"))


@given(SEQUENCES)
def test_every_beginning_is_one_node_which_attends_as_in_its_own_sequence(sequences):
    tree = PrefixTree(sequences, torch.device("cpu"))
    nodes = tree.ids.size(1)
    assert nodes == len({sequence[: end + 1] for sequence in sequences for end in range(len(sequence))})
    torch.manual_seed(0)
    states = torch.randn(1, 4, nodes, 8), torch.randn(1, 2, nodes, 8), torch.randn(1, 2, nodes, 8)
    attended = tree.attend(MODULE, *states, scaling=0.3)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tuple(tree.ids[0, path].tolist()) == sequence
        assert tree.positions[0, path].tolist() == list(range(len(sequence)))
        alone = torch.nn.functional.scaled_dot_product_attention(
            *(each[:, :, path] for each in states), is_causal=True, scale=0.3, enable_gqa=True
        )
        torch.testing.assert_close(attended[:, path], alone.transpose(1, 2), rtol=1e-4, atol=1e-5)
