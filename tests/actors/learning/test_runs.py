"""Trials that take turns on one learner, each against the same run with a learner to itself."""

import gc
import weakref
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from actors.errors import RunError
from actors.learning import shared_base
from actors.learning.config import LearnerOptions, LearnerSpec, LoraSection
from actors.learning.runs import Runs
from actors.model.loading import ModelSource
from actors.model.quantization import Quantization
from actors.model.tensor_files import local_rows
from actors.types import Batch
from tests.learners import LORA, OPTIONS, TIMES, as_sampled_by, random_samples
from tests.tiny import make_model, make_tokenizer, nudge, save_model

ADAM = {"optim": "adamw_torch_fused", "learning_rate": 1e-2, "lr_scheduler_type": "linear"}
VARIED = [
    (LORA, {"beta": 0.1, "gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}),
    ({"r": 3, "lora_alpha": 5, "target_modules": ["q_proj"]}, {"temperature": 0.7, "seed": 1, "optim": "adagrad"}),
    (LORA | {"use_dora": True}, {"beta": 0.02, "full_determinism": True, "learning_rate": 3e-3}),
]


def spec_of(source, folder, lora, options=None, strategy="ddp"):
    options = LearnerOptions(**OPTIONS | ADAM | (options or {}))
    source = source if isinstance(source, ModelSource) else ModelSource(str(source))
    return LearnerSpec(source, lora and LoraSection(**lora), options, 3, folder, 40, strategy=strategy)


def add(runs, number, spec):
    return runs.add(number, spec, make_tokenizer(), lambda: None)


def step(learner, seed):
    (metrics,) = learner.train_on(Batch.of(as_sampled_by(make_model(), random_samples(groups=2, seed=seed))))
    return {name: value for name, value in metrics.items() if name not in TIMES}


def weights_of(learner):
    return {name: local_rows(weight)[0].clone() for name, weight in learner.model.named_parameters()}


@contextmanager
def as_on_a_gpu():
    with mock.patch("actors.learning.runs._is_on_device", return_value=True):
        yield


def assert_turns_change_nothing(specs, shares=True):
    """Each trial makes a step and is paused, and is then resumed to make two more between those of the others."""
    expected = []
    for spec in specs:
        alone = add(Runs(), 0, spec)
        expected.append(([step(alone, seed) for seed in range(3)], weights_of(alone)))

    runs, metrics = Runs(), {}
    with as_on_a_gpu():
        for number, spec in enumerate(specs, 1):
            learner, folder = add(runs, number, spec), spec.output_dir / str(number)
            metrics[number] = [step(learner, 0)]
            learner.snapshot().write(folder)
            learner.accelerator.wait_for_everyone()
            runs.drop(number)
        for number, spec in enumerate(specs, 1):
            add(runs, number, replace(spec, resume_from=spec.output_dir / str(number) / "checkpoint-1"))
        for seed in (1, 2):
            for number, spec in enumerate(specs, 1):
                metrics[number].append(step(runs.use(number), seed))
                assert torch.are_deterministic_algorithms_enabled() == spec.options.full_determinism
        memory = set()
        for number, (steps, weights) in enumerate(expected, 1):
            assert metrics[number] == steps and steps[-1]["grad_norm"] > 0
            torch.testing.assert_close(weights_of(runs.use(number)), weights, rtol=0, atol=0)
            layer = next(part for name, part in runs.use(number).model.named_modules() if name.endswith("o_proj"))
            memory.add(local_rows(layer.weight)[0].data_ptr())
    torch.use_deterministic_algorithms(False)
    assert (len(memory) == 1) == shares


def test_trials_with_different_adapters_and_options_share_the_base_and_nothing_else(tiny_model, tmp_path):
    assert_turns_change_nothing([spec_of(tiny_model, tmp_path, *each) for each in VARIED])


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs the extra 'qlora'")
def test_trials_share_a_4_bit_base_with_its_scales(tiny_model, tmp_path):
    in_4_bits = Quantization(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    specs = [spec_of(ModelSource(str(tiny_model), quantization=in_4_bits), tmp_path, *each) for each in VARIED[:2]]
    assert_turns_change_nothing(specs)
    runs = Runs()
    layers = [add(runs, n, specs[0]).model.get_base_model().model.layers[0].mlp.up_proj.base_layer for n in (1, 2)]
    assert layers[0].quant_state is layers[1].quant_state is not None


def test_every_trial_starts_from_the_starting_adapter(tiny_model, tmp_path):
    nudge(get_peft_model(make_model(), LoraConfig(**LORA))).save_pretrained(tmp_path / "adapter")
    source = ModelSource(str(tiny_model), str(tmp_path / "adapter"))
    assert_turns_change_nothing([spec_of(source, tmp_path, None, {"beta": beta}) for beta in (0.1, 0.0)])


def test_a_head_that_one_trial_casts_stays_as_it_was_for_the_others(tmp_path):
    model = save_model(tmp_path / "model", tie_word_embeddings=False)
    narrow = {"model_init_kwargs": {"dtype": "bfloat16"}}
    options = [narrow | {"cast_lm_head_to_fp32": casts} for casts in (True, False)]
    assert_turns_change_nothing([spec_of(model, tmp_path, LORA, each) for each in options])


def test_trials_share_a_mixture_of_experts(tmp_path):
    model = save_model(tmp_path / "model", "qwen3_moe", num_local_experts=4, num_experts_per_tok=2)
    targets = [["q_proj", "gate_proj", "up_proj", "down_proj"], ["v_proj"]]
    assert_turns_change_nothing([spec_of(model, tmp_path, LORA | {"target_modules": each}) for each in targets])


@pytest.mark.parametrize("lora", [None, LORA | {"init_lora_weights": "olora"}, LORA | {"bias": "all"}])
def test_a_run_that_changes_its_base_gets_one_of_its_own(tiny_model, tmp_path, lora):
    runs, plain = Runs(), spec_of(tiny_model, tmp_path, LORA)
    before = weights_of(add(runs, 1, plain))
    step(add(runs, 2, spec_of(tiny_model, tmp_path, lora)), 0)
    assert not shared_base.base_key(spec_of(tiny_model, tmp_path, lora))
    for learner in (runs.use(1), add(runs, 3, plain)):
        torch.testing.assert_close(weights_of(learner), before, rtol=0, atol=0)


def test_a_model_whose_copy_would_call_the_original_is_loaded_for_each_trial(tiny_model, tmp_path, monkeypatch, capsys):
    def with_a_closure(*arguments, **options):
        model = load_base(*arguments, **options)
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda states: mlp.down_proj(mlp.gate_proj(states) * mlp.up_proj(states))
        return model

    load_base = shared_base.load_base
    for module in ("shared_base", "build"):
        monkeypatch.setattr(f"actors.learning.{module}.load_base", with_a_closure)
    specs = [spec_of(tiny_model, tmp_path, LORA, {"seed": seed}) for seed in (1, 2)]
    assert_turns_change_nothing(specs, shares=False)
    assert "cannot be copied" in capsys.readouterr().out


def test_the_base_is_loaded_once_and_a_dropped_trial_leaves_nothing(tiny_model, tmp_path):
    def tensors():
        return sum(issubclass(type(each), torch.Tensor | torch.nn.Module) for each in gc.get_objects())

    runs, counts = Runs(), []
    with mock.patch.object(shared_base, "load_base", wraps=shared_base.load_base) as load_base:
        for number in range(1, 5):
            learner = weakref.ref(add(runs, number, spec_of(tiny_model, tmp_path, *VARIED[number % 2])))
            step(learner(), 0)
            runs.drop(number)
            assert learner() is None
            counts.append(tensors())
        assert load_base.call_count == 1
        add(runs, 5, spec_of(tiny_model, tmp_path, LORA, {"model_init_kwargs": {"dtype": "bfloat16"}}))
        assert load_base.call_count == 2
    assert len(set(counts[1:])) == 1


def test_a_waiting_trial_holds_nothing_on_the_device_but_the_base(tiny_model, tmp_path):
    runs, spec = Runs(), spec_of(tiny_model, tmp_path, LORA)
    with as_on_a_gpu():
        waiting = add(runs, 1, spec)
        step(waiting, 0)
        add(runs, 2, spec)
    held = [weight.untyped_storage().nbytes() > 0 for weight in waiting.model.parameters()]
    assert held == [not weight.requires_grad for weight in waiting.model.parameters()]
    assert {state["exp_avg"].untyped_storage().nbytes() for state in waiting.optimizer.state.values()} == {0}


def test_the_sampler_is_checked_until_one_trial_on_the_base_has_passed(tiny_model, tmp_path):
    runs, spec = Runs(), replace(spec_of(tiny_model, tmp_path, LORA), max_sampler_gap=0.01)
    wrong, right = Batch.of(random_samples(1)), Batch.of(as_sampled_by(make_model(), random_samples(1)))
    for number in (1, 2, 3, 0):
        add(runs, number, spec)
    for number in (1, 2):
        with pytest.raises(RunError, match="different models"):
            runs.train(number, wrong)
    runs.train(2, right)
    assert len(runs.train(3, wrong)) == 1
    with pytest.raises(RunError, match="different models"):
        runs.train(0, wrong)  # it has a base of its own
