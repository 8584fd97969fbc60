"""torch has variable-length attention only on a GPU. This gives its operators a plain kernel on a CPU.

It follows FlashAttention's documented rules, of which only a GPU can confirm that the real kernel follows them too.
"""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch

from actors.kernels.paths import ForwardPath


def _sequences(query, key, starts_q, starts_k, max_q, max_k, scale, window):
    """Each sequence's queries and keys as slices, and its attention weights (heads, queries, keys)."""
    assert starts_q.dtype == starts_k.dtype == torch.int32
    assert (starts_q[-1], starts_k[-1]) == (len(query), len(key))
    assert 0 < starts_q.diff().min() <= starts_q.diff().max() <= max_q
    assert starts_k.diff().max() <= max_k
    left, right = (torch.inf if side < 0 else side for side in window)
    for of_q, of_k in zip(pairwise(starts_q.tolist()), pairwise(starts_k.tolist()), strict=True):
        queries, keys = slice(*of_q), slice(*of_k)
        scores = torch.einsum("qhd,khd->hqk", query[queries], key[keys]) * scale
        # The last query is aligned with the last key.
        behind = torch.arange(-scores.size(1), 0)[:, None] - torch.arange(-scores.size(2), 0)
        yield queries, keys, scores.masked_fill((behind > left) | (-behind > right), -torch.inf).softmax(-1)


def _widened(query, key, value):
    assert query.dtype == key.dtype == value.dtype
    assert query.size(-1) <= 256
    return [each.double().repeat_interleave(query.size(1) // each.size(1), dim=1) for each in (query, key, value)]


def _forward(query, key, value, starts_q, starts_k, max_q, max_k, is_causal, scale, window, *_):
    q, k, v = _widened(query, key, value)
    sequences = _sequences(q, k, starts_q, starts_k, max_q, max_k, scale, window)
    attended = torch.cat([torch.einsum("hqk,khd->qhd", weights, v[keys]) for _, keys, weights in sequences])
    return attended.to(query.dtype), torch.empty(0), torch.empty(0)


def _backward(gradient, query, key, value, _out, _lse, starts_q, starts_k, max_q, max_k, _causal, _rng, scale, window):
    (q, k, v), gradient = _widened(query, key, value), gradient.double()
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    for queries, keys, weights in _sequences(q, k, starts_q, starts_k, max_q, max_k, scale, window):
        of_weights = torch.einsum("qhd,khd->hqk", gradient[queries], v[keys])
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * scale
        dq[queries] = torch.einsum("hqk,khd->qhd", of_scores, k[keys])
        dk[keys] = torch.einsum("hqk,qhd->khd", of_scores, q[queries])
        dv[keys] = torch.einsum("hqk,qhd->khd", weights, gradient[queries])
    dk, dv = (each.unflatten(1, (key.size(1), -1)).sum(2) for each in (dk, dv))
    return tuple(each.to(query.dtype) for each in (dq, dk, dv))


@contextmanager
def varlen_on_the_cpu():
    """Inside this, a learner takes a GPU's forward pass."""
    from torch.nn.attention import varlen

    varlen._varlen_attn.register_kernel("cpu", _forward)
    varlen._varlen_attn_backward.register_kernel("cpu", _backward)
    try:
        with mock.patch("actors.learning.forward.forward_path", return_value=ForwardPath("varlen")):
            yield
    finally:
        for operator in (varlen._varlen_attn, varlen._varlen_attn_backward):
            operator.register_kernel("cpu", operator._init_fn)
