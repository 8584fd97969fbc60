"""What is refused of a model before any of its weights load."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from actors.errors import InputError
from pipeline.config.load import load_config
from pipeline.inputs.prepare import prepare
from tests import tiny
from tests.projects import write_lines
from tests.tiny import CHAT_TEMPLATE, make_model, make_tokenizer, rewrite, save_model

LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture
def model(project, tiny_model):
    return shutil.copytree(tiny_model, project / "model")


def prepared(*overrides, prompt="one"):
    write_lines(Path("train.jsonl"), [{"question": prompt, "answer": "1"}, {"question": "two", "answer": "2"}])
    return prepare(load_config("config.yaml", ["data.eval=null", "model=./model", *overrides]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 3}, r"nothing is stored for model\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"no place for model\.layers\.1\."),
        ({"vocab_size": 330}, r"shape differs for model\.embed_tokens\.weight"),
        ({"tie_word_embeddings": False}, r"nothing is stored for lm_head\.weight"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised with gptq"),
    ],
)
def test_weights_that_would_be_lost_or_made_up_are_refused(model, change, cause):
    rewrite(model, **change)
    with pytest.raises(InputError, match=cause):
        prepared()


def test_tensors_that_transformers_declares_ignorable_are_ignored(model):
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    torch.save(weights, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    assert prepared().model.identity["base"].startswith("weights:")


def test_a_quantised_model_is_not_quantised_again(project):
    tiny.save_mxfp4(project / "model")
    with pytest.raises(InputError, match="quantised with mxfp4 already"):
        prepared("trl.model_init_kwargs.quantization_config={load_in_4bit: true}")


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (".layers.", ".language_model.layers.", "missing adapter keys"),
        (".layers.1.self_attn.q_proj.lora_A.", ".norm.", r"holds model\.norm\.weight"),
    ],
)
def test_an_adapter_whose_tensors_would_not_land_is_refused(project, tiny_model, before, after, cause):
    adapted = get_peft_model(make_model(), LoraConfig(r=4, lora_alpha=8))
    adapted.active_peft_config.base_model_name_or_path = str(tiny_model)
    adapted.save_pretrained(project / "model")
    file = project / "model/adapter_model.safetensors"
    save_file({name.replace(before, after): tensor for name, tensor in load_file(file).items()}, file)
    with pytest.raises(InputError, match=f"does not fit .*{cause}"):
        prepared("lora=null")


def test_a_router_that_peft_cannot_adapt_is_named(project):
    save_model(project / "model", "llama4_text", num_local_experts=2, intermediate_size_mlp=32)
    with pytest.raises(InputError, match=r"lora\.exclude_modules: \[router\]"):
        prepared("lora.target_modules=all-linear")


def test_a_token_without_an_embedding_is_refused_only_if_it_is_used(model):
    (tokenizer := make_tokenizer()).add_tokens(["<plan>"])
    tokenizer.save_pretrained(model)
    prepared()
    with pytest.raises(InputError, match=r"embeddings have 320 rows, but train\.jsonl line 1 has the token '<plan>'"):
        prepared(prompt="<plan> one")
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.save_pretrained(model)
    with pytest.raises(InputError, match="never write the end-of-text token '<done>'"):
        prepared()


def test_an_adapters_added_tokens_can_be_used(project, tiny_model, caplog):
    tiny.save_adapter_with_added_tokens(project / "model", tiny_model)
    with caplog.at_level(logging.INFO, "grpo"):
        assert tiny.VOCABULARY in prepared("lora=null", prompt="<plan> one").train[0].ids
    assert "continues from the adapter" in caplog.text


def test_lengths_on_both_sides_of_longropes_switch_are_refused(project):
    save_model(project / "model", rope_parameters=LONGROPE)
    room = 64 - prepared().train.longest
    prepared(f"trl.max_completion_length={room}")
    for override in (f"trl.max_completion_length={room + 1}", "generators.max_model_len=128"):
        with pytest.raises(InputError, match="past 64 tokens"):
            prepared(override)
    save_model(project / "model", rope_parameters=LONGROPE | {"short_factor": LONGROPE["long_factor"]})
    prepared(f"trl.max_completion_length={room + 1}")


def test_dynamic_rope_never_gets_a_length_at_which_it_rescales(project):
    save_model(project / "model", rope_parameters={"rope_type": "dynamic", "factor": 4.0}, max_position_embeddings=64)
    with pytest.raises(InputError, match="context of 64"):
        prepared("trl.max_completion_length=64")


def test_a_chat_template_that_only_the_processor_has_is_used(model):
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert prepared().model.tokenizer.chat_template == CHAT_TEMPLATE


def test_the_first_batch_is_checked_unless_vllm_is_told_to_round_otherwise(model):
    cases = ([], ["health.max_sampler_gap=0.5"], ["health.sampler=off"], ["generators.vllm_args.quantization=fp8"])
    assert [prepared(*overrides).learner.max_sampler_gap for overrides in cases] == [0.1, 0.5, None, None]
