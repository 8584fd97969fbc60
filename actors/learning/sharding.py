"""FSDP2: splitting a model, and so its gradients and its optimiser's state, between the ranks.

It calls torch directly. accelerate's FSDP runs DDP on a CPU, and saves checkpoints that DDP cannot read.
"""

from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from actors.model.deferred import DeferredBase, allocate


class Sharded(torch.nn.Module):
    """Shards `module` in place, moving one layer at a time to the device. Every pass through it is a collective.

    What is outside the layers is gathered for a whole pass, so TRL's fused head can read tied embeddings. That unit
    is this wrapper because FSDP replaces a unit's class, and transformers saves a model by its class.
    Unlike DDP it has no `no_sync`: gradients are scattered after each micro-batch, and accumulate as shards.
    """

    def __init__(self, module: Any, args: Any, deferred: DeferredBase | None = None) -> None:
        super().__init__()
        self.module = module
        if args.device.type == "cuda":
            torch.cuda.set_device(args.device)  # FSDP shards onto the current one
        mesh = DeviceMesh.from_group(dist.group.WORLD, args.device.type)  # type: ignore[arg-type]
        exact = MixedPrecisionPolicy(reduce_dtype=torch.float32)
        # Left to autocast, a 16-bit copy of every gathered weight would stay on the device until the backward pass.
        dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
        mixed = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        for layer in reversed(layers(module)):  # inner ones first
            allocate(layer, args.device)
            _reduce_unused_weights_too(fully_shard(layer, mesh=mesh, mp_policy=mixed))
            _take_shards(layer, deferred)
        allocate(module, args.device)
        # peft freezes an adapter through the parameters that it finds, which between passes must be the shards.
        root = fully_shard(
            self, mesh=mesh, mp_policy=exact if args.cast_lm_head_to_fp32 else mixed, reshard_after_forward=True
        )
        _take_shards(root, deferred)
        # FSDP would note the gradients' types in the first pass, which may be the reference's, with nothing to train.
        root._get_fsdp_state()._lazy_init()
        self.register_forward_hook(lambda *_: None if torch.is_grad_enabled() else _forget_passes(root))

    def forward(self, **inputs: Any) -> Any:
        return self.module(**inputs)


def _take_shards(unit: Any, deferred: DeferredBase | None) -> None:
    """Unit by unit, so that the device never holds the base twice."""
    if deferred and deferred.take_shards():
        unit._apply(lambda tensor: tensor, recurse=False)  # after which FSDP looks for each shard's memory again


def _reduce_unused_weights_too(unit: Any) -> None:
    """An expert may get tokens on some ranks only, and every rank has to send as many gradients as the others."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True)
        return
    # torch 2.11, which GPU machines often come with, has no such switch. It sends the gradients that it finds.
    if not (group := unit._get_fsdp_state()._fsdp_param_group):
        return
    reduce = group.post_backward

    def with_zeros(*arguments: Any) -> None:
        for weight in (each.unsharded_param for each in group.fsdp_params if group.is_unsharded):
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        reduce(*arguments)

    group.post_backward = with_zeros


def _forget_passes(root: Any) -> None:
    """FSDP lists each pass until the next backward one, and for a reference model that never comes."""
    passes = root._get_fsdp_state()._comm_ctx.post_forward_order
    while passes:
        passes.pop()._post_forward_indices.clear()


def layers(model: Any) -> list[torch.nn.Module]:
    """The blocks that are gathered one at a time. One that shares a weight with another cannot be."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    names = getattr(model, "_no_split_modules", None) or ()
    return [
        block
        for stack in model.modules()
        if isinstance(stack, torch.nn.ModuleList)
        for block in stack
        if isinstance(block, GradientCheckpointingLayer) or type(block).__name__ in names
        if all(uses[id(parameter)] == 1 for parameter in block.parameters())
    ]


@torch.no_grad()
def gather_adapter(model: Any) -> dict[str, torch.Tensor]:
    """A collective. Rank 0 gets the weights of the adapter that trains, in host memory."""
    whole = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        if ".lora_" in name and ".default." in name:
            weight = weight.full_tensor() if isinstance(weight, DTensor) else weight
            if not dist.is_initialized() or dist.get_rank() == 0:
                whole[name] = weight.to("cpu", copy=True)
    return whole
