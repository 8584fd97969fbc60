"""The script's own model object, from one trainer to the next."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from pipeline import GRPOConfig, GRPOTrainer
from pipeline.drop_in.user_model import UserModel
from pipeline.inputs.prepare import prepare
from pipeline.monitor.notices import notices
from tests.tiny import nudge

ROWS = [{"prompt": "one"}]


def length(completions):
    return [len(completion) for completion in completions]


def start(model, folder, peft_config):
    """All that a trainer does before Ray starts. Returns it and the adapter that workers would get."""
    trainer = GRPOTrainer(model, length, GRPOConfig(folder, max_completion_length=4), ROWS, peft_config=peft_config)
    sections = trainer._user_model.for_workers(trainer.processing_class, folder)
    with notices():
        prepare(trainer._script(ROWS, None).config(sections))
    return trainer, load_file(f"{sections['model']}/adapter_model.safetensors")


@pytest.mark.parametrize("options", [{}, {"target_modules": "all-linear"}, {"target_modules": ["up_proj"]}])
def test_a_second_trainer_with_the_same_peft_config_continues(tiny_model, tmp_path, capsys, options):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    first, _ = start(model, tmp_path, LoraConfig(**options))
    assert "continues" not in capsys.readouterr().err
    trained = copy.deepcopy(get_peft_model_state_dict(nudge(first.model)))
    _, handed_over = start(model, tmp_path, LoraConfig(**options))
    torch.testing.assert_close(handed_over, trained, rtol=0, atol=0)
    assert "continues from the adapter" in capsys.readouterr().err
    assert not list(tmp_path.glob("starting_models/*/model.safetensors")), "the base is as it was"


@pytest.mark.parametrize("other", [{"r": 2}, {"lora_alpha": 64}, {"target_modules": ["up_proj"]}])
def test_a_second_trainer_with_another_peft_config_says_that_it_starts_blank(tiny_model, tmp_path, capsys, other):
    model, ids = AutoModelForCausalLM.from_pretrained(tiny_model), torch.tensor([[5, 6, 7]])
    untrained = model(ids).logits
    nudge(start(model, tmp_path, LoraConfig())[0].model)
    second, handed_over = start(model, tmp_path, LoraConfig(**other))
    said = capsys.readouterr().err
    assert "starts from a blank one" in said
    assert "continues" not in said
    assert torch.equal(second.model(ids).logits, untrained)
    assert any("q_proj" in name for name in handed_over) == ("target_modules" not in other)


@pytest.mark.parametrize("adapter", [None, {}, {"modules_to_save": ["lm_head"]}], ids=["whole", "lora", "with a head"])
def test_a_model_held_in_bfloat16_keeps_an_update_too_small_for_that_type(tiny_model, tmp_path, adapter):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model = (model if adapter is None else get_peft_model(model, LoraConfig(**adapter))).to(torch.bfloat16)
    UserModel(nudge(copy.deepcopy(model).float(), 1e-6), GRPOConfig(), None, None).save(tmp_path / "checkpoint")
    user_model = UserModel(model, GRPOConfig(), None, None)
    user_model.load_checkpoint(tmp_path / "checkpoint")
    user_model.save(tmp_path / "saved")
    trained, saved = (load_file(*(tmp_path / name).glob("*.safetensors")) for name in ("checkpoint", "saved"))
    torch.testing.assert_close(saved, trained, rtol=0, atol=0)
    assert model(torch.tensor([[5, 6, 7]])).logits.dtype == (torch.bfloat16 if adapter == {} else torch.float32)
