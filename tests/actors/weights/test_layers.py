"""Reading a model a layer at a time gives what `save_pretrained` writes."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from actors.errors import RunError
from actors.weights import layers
from actors.weights.layers import Layers, write_layers
from tests.tiny import make_model, save_model

EXPERTS = {"num_experts_per_tok": 2, "tie_word_embeddings": False}
MODELS = {
    "llama": {},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32},
    "mixtral": EXPERTS | {"num_local_experts": 4},
}


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_files_hold_a_checkpoints_tensors_with_matrices_in_the_generators_precision(
    tmp_path, monkeypatch, model_type, dtype
):
    saved = save_model(tmp_path / "saved", model_type, **MODELS[model_type])
    model = AutoModelForCausalLM.from_pretrained(saved)
    model.config.save_pretrained(tmp_path)
    monkeypatch.setattr(layers, "_FILE_BYTES", 1)
    *files, _ = write_layers(Layers(model, dtype), tmp_path)

    assert len(files) == (4 if model.config.tie_word_embeddings else 5)
    written = {name: tensor for file in files for name, tensor in load_file(file).items()}
    expected = {k: v.to(dtype) if v.ndim > 1 else v for k, v in load_file(saved / "model.safetensors").items()}
    torch.testing.assert_close(written, expected, rtol=0, atol=0)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    torch.testing.assert_close(loaded.state_dict(), model.to(dtype).state_dict(), rtol=0, atol=0)


def test_a_weight_that_is_lost_in_renaming_is_an_error(tmp_path, monkeypatch):
    def lossy(model, tensors):
        return {name: tensor for name, tensor in tensors.items() if "1.mlp.up_proj" not in name}

    monkeypatch.setattr(layers, "revert_weight_conversion", lossy)
    with pytest.raises(RunError, match=r"nothing is stored for model\.layers\.1\.mlp\.up_proj"):
        list(write_layers(Layers(make_model(), torch.float32), tmp_path))
