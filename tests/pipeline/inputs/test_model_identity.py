import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

from actors.errors import InputError
from actors.model.loading import ModelSource, load_base
from pipeline.config.load import load_config
from pipeline.inputs.model import inspect_model
from pipeline.inputs.model_source import identify, validate_same_weights
from tests.hub import OfflineHub
from tests.tiny import make_model, make_tokenizer, save_model


def identity_of(folder):
    return identify(ModelSource(str(folder)))


def inspect(*overrides, recorded=None):
    return inspect_model(load_config("config.yaml", overrides), recorded)


def test_a_fingerprint_survives_copying_and_sharding(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "README.md").write_text("A note.")
    make_model().save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert identity_of(tiny_model) == identity_of(copy) == identity_of(tmp_path / "shards")


def test_a_fine_tune_of_any_one_tensor_has_another_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr("actors.model.weight_files._READS", 1)  # as for a model with thousands of tensors
    model, seen = make_model(), set()
    for parameter in model.parameters():
        with torch.no_grad():
            parameter += 1e-4
        model.save_pretrained(tmp_path)
        seen.add(identity_of(tmp_path)["base"])
    assert len(seen) == len(list(model.parameters()))


def test_a_replaced_folder_is_refused_and_a_moved_one_is_not(tiny_model, tmp_path):
    recorded, moved = identity_of(tiny_model), shutil.copytree(tiny_model, tmp_path / "moved")
    validate_same_weights(recorded, identity_of(moved), ModelSource(str(moved)), "Put it back.")
    save_model(moved, initializer_range=0.11)
    with pytest.raises(InputError, match=r"moved does not hold the base model .* Put it back"):
        validate_same_weights(recorded, identity_of(moved), ModelSource(str(moved)), "Put it back.")


@pytest.mark.parametrize("kept", [0, 5, 100, 100_000])
def test_a_weight_file_that_is_cut_short_is_refused(tiny_model, tmp_path, kept):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"are damaged .*model\.safetensors"):
        identity_of(file.parent)


def test_a_run_keeps_its_commit_when_the_branch_moves(project, tiny_model, monkeypatch):
    hub = OfflineHub(project / "hub", monkeypatch)
    first = hub.push("org/model", tiny_model)
    started = inspect("model=org/model")
    second = hub.push("org/model", save_model(project / "newer", initializer_range=0.11))

    assert started.identity == {"base": f"org/model@{first}"}
    assert torch.equal(load_base(started.source, "float32").lm_head.weight, make_model().lm_head.weight)
    assert inspect("model=org/model", recorded=started.identity).source.revision == first
    assert inspect("model=org/model").source.revision == second


def test_an_adapter_by_hub_id_gets_the_revision_and_keeps_its_chat_template(project, tiny_model, monkeypatch):
    hub = OfflineHub(project / "hub", monkeypatch)
    base = hub.push("org/model", tiny_model)
    adapted, tokenizer = get_peft_model(make_model(), LoraConfig(r=4, lora_alpha=8)), make_tokenizer()
    adapted.active_peft_config.base_model_name_or_path = "org/model"
    adapted.save_pretrained(project / "adapter", save_embedding_layers=False)
    tokenizer.chat_template = "{{ messages[0].content }} =>"
    tokenizer.save_pretrained(project / "adapter")
    adapter = hub.push("org/adapter", project / "adapter", branch="v2")

    found = inspect("model=org/adapter", "trl.model_init_kwargs.revision=v2")
    assert found.identity == {"base": f"org/model@{base}", "adapter": f"org/adapter@{adapter}"}
    assert found.tokenizer.chat_template == tokenizer.chat_template
