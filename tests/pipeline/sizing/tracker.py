"""The peak memory of a GPU learner, as torch's trackers count it on fake tensors."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from peft import get_peft_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM
from trl.trainer.utils import add_fused_lm_head

from actors.learning.sharding import Sharded

_IN_BFLOAT16 = SimpleNamespace(device=torch.device("cpu"), bf16=True, fp16=False, cast_lm_head_to_fp32=False)


def peak_bytes(folder, adapter, shards, tokens, recomputes=True):
    """Over two passes, so that the second finds the gradients of the first in memory."""
    model = _skeleton(folder, adapter, recomputes)
    unmasked = patch(f"{type(model.get_decoder()).__module__}.create_causal_mask", lambda **_: None)  # as in varlen
    with _fake_ranks(shards), FakeTensorMode(allow_non_fake_inputs=True), unmasked:
        _fill(model)
        model = Sharded(model, _IN_BFLOAT16) if shards > 1 else model
        trained = [each for each in model.parameters() if each.requires_grad]
        optimiser = torch.optim.AdamW(trained)
        for each in trained:  # The fused update needs no more than this, but its fake kernel makes copies.
            optimiser.state[each] = {"exp_avg": torch.empty_like(each), "exp_avg_sq": torch.empty_like(each)}
        tracker = FSDPMemTracker(model, optimiser) if shards > 1 else _Tracker()
        if shards == 1:
            tracker.track_external(model, optimiser)
        ids = torch.zeros((1, tokens), dtype=torch.long)
        inputs = {"input_ids": ids, "shift_labels": ids}
        totals = []
        # The tracker's own method also visits every module after every operation, which takes minutes.
        tracker._update_peak_stats = lambda _: totals.append(tracker._curr_mem_snap[ids.device]["Total"])
        with tracker:
            for _ in range(2):
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(**inputs, fused_lm_head=True).log_probs.sum()
                loss.backward()
                tracker.reset_mod_stats()
    return max(totals)


class _Tracker(MemTracker):
    def _track_module_params_and_buffers(self, module, install_grad_hooks=True):
        """torch's own hooks every parameter, which a frozen one refuses. A gradient is counted without a hook too."""
        return super()._track_module_params_and_buffers(module, install_grad_hooks=False)


def _skeleton(folder, adapter, recomputes):
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(folder)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if adapter else torch.float32)
        add_fused_lm_head(model, outputs=("log_probs", "entropy"))
        if recomputes:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return (get_peft_model(model, copy.deepcopy(adapter)) if adapter else model).train()


def _fill(model):
    """Replace each meta tensor by a fake one, and keep tied weights tied."""
    fakes = {}
    for module in model.modules():
        for name, meta in module.named_parameters(recurse=False):
            fake = torch.nn.Parameter(torch.empty(meta.shape, dtype=meta.dtype), meta.requires_grad)
            setattr(module, name, fakes.setdefault(meta, fake))
        for name, meta in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(meta.shape, dtype=meta.dtype))


@contextmanager
def _fake_ranks(count):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    try:
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")  # which fake mode could not build
        with patch.object(DeviceMesh, "from_group", return_value=mesh):
            yield
    finally:
        dist.destroy_process_group()
