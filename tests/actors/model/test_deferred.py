"""Two gloo ranks read their shards, and together have what `load_base` loads."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from actors.errors import RunError
from actors.learning.sharding import Sharded
from actors.model.deferred import DeferredBase, read_weights, safetensors_folder
from actors.model.loading import ModelSource, load_base
from tests import tiny
from tests.actors.learning.test_fsdp import on_two_ranks  # noqa: F401
from tests.tiny import make_model, save_model

pytestmark = pytest.mark.slow


def with_a_stored_head(folder, change):
    weights = load_file(save_model(folder) / "model.safetensors")
    head = weights["model.embed_tokens.weight"].clone()
    head[-1, -1] += change
    return tiny.rewrite(folder, weights | {"lm_head.weight": head})


def in_bfloat16_shards(folder):
    make_model().bfloat16().save_pretrained(folder, max_shard_size="100KB")
    return folder


def with_added_tokens(folder):
    tiny.save_adapter_with_added_tokens(folder.with_name("adapter"), save_model(folder, tie_word_embeddings=False))
    return folder


MODELS = {
    "tied": save_model,
    "tied, and stored twice": lambda folder: with_a_stored_head(folder, 0.0),
    "tied by its config only": lambda folder: with_a_stored_head(folder, 1.0),
    "bfloat16 shards": in_bfloat16_shards,
    "eleven experts": lambda folder: save_model(folder, "mixtral", num_local_experts=11),
    "no expert for rank 1": lambda folder: save_model(folder, "mixtral", num_local_experts=1, num_experts_per_tok=1),
    "split on loading": lambda folder: save_model(folder, "hrm_text", num_key_value_heads=4),
    "joined on loading": lambda folder: save_model(folder, "olmo_hybrid", num_hidden_layers=4),
    "scaled embeddings": lambda folder: save_model(folder, "gemma3_text"),
    "buffers that a parent fills": lambda folder: save_model(folder, "falcon_h1", mamba_d_ssm=128, mamba_n_heads=4),
    "fp8": tiny.save_fp8,
    "mxfp4": tiny.save_mxfp4,
    "added tokens": with_added_tokens,
}


def everything_in(model):
    named = [*model.named_parameters(), *model.named_buffers()]  # a tied weight is there once
    return {name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for name, tensor in named}


def compare_with_a_whole_load(source, dtype):
    deferred = DeferredBase(source, dtype, safetensors_folder(source))
    args = SimpleNamespace(device=torch.device("cpu"), bf16=False, fp16=False, cast_lm_head_to_fp32=False)
    Sharded(deferred.model.requires_grad_(dtype == "float32"), args)
    deferred.read()
    whole = load_base(source, dtype)
    torch.testing.assert_close(everything_in(deferred.model), everything_in(whole), rtol=0, atol=0)
    assert deferred.model.config.to_dict() == whole.config.to_dict()
    assert deferred.model.generation_config == whole.generation_config


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_the_shards_make_up_the_model(on_two_ranks, tmp_path, name, dtype):  # noqa: F811
    model, adapter = MODELS[name](tmp_path / "model"), tmp_path / "adapter"
    on_two_ranks(compare_with_a_whole_load, ModelSource(str(model), str(adapter) if adapter.exists() else None), dtype)


def test_a_checkpoint_that_lacks_a_weight_or_has_another_shape_is_refused(tmp_path):
    weights = load_file(save_model(tmp_path) / "model.safetensors")
    with pytest.raises(ValueError, match=r"shape \[128, 128\], not \[64, 128\]"):
        read_weights(make_model(intermediate_size=64), tmp_path)
    del weights["model.norm.weight"]
    with pytest.raises(RunError, match=r"nothing is stored for model\.norm\.weight"):
        read_weights(make_model(), tiny.rewrite(tmp_path, weights))
