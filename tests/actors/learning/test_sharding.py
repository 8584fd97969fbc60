"""A sharded model whose ranks do not all use the same weights."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from transformers.modeling_layers import GradientCheckpointingLayer

from actors.learning.sharding import Sharded
from tests.actors.learning.test_fsdp import on_two_ranks  # noqa: F401

pytestmark = pytest.mark.slow


class Experts(GradientCheckpointingLayer):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(2, 2, bias=False) for _ in range(3))

    def forward(self, inputs):
        return self.experts[dist.get_rank()](inputs)


class Routed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.blocks = torch.nn.Parameter(torch.ones(2)), torch.nn.ModuleList([Experts()])

    def forward(self, inputs):
        return self.blocks[0](self.scale * inputs)


def gradients_of_experts(has_switch):
    if not has_switch and hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        del FSDPModule.set_reduce_scatter_unused_params
    args = SimpleNamespace(device=torch.device("cpu"), bf16=False, fp16=False, cast_lm_head_to_fp32=False)
    model = Sharded(Routed(), args)
    for _ in range(2):
        model(inputs=torch.full((1, 2), dist.get_rank() + 1.0)).sum().backward()
    return [expert.weight.grad.full_tensor().unique().item() for expert in model.module.blocks[0].experts]


@pytest.mark.parametrize("has_switch", [True, False], ids=["as installed", "as in torch 2.11"])
def test_an_expert_that_one_rank_uses_gets_its_own_gradient(on_two_ranks, has_switch):  # noqa: F811
    assert on_two_ranks(gradients_of_experts, has_switch) == [[1, 2, 0]] * 2
