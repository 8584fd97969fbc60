import asyncio
from importlib.util import find_spec

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from actors.generation.config import EngineSpec, GeneratorsConfig
from actors.generation.engine import build_engine
from actors.learning.config import LearnerOptions, LearnerSpec, LoraSection, ModelInit
from actors.learning.trainer import Learner
from actors.model.loading import ModelSource, load_base
from actors.model.quantization import Quantization
from actors.types import Batch, PolicyVersion, Prompt, Request, Sample, Sampling
from tests.learners import LORA, OPTIONS, Harness, as_sampled_by, random_samples
from tests.tiny import BOS, EOS, make_model, make_tokenizer, plain_logprobs

pytestmark = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs the extra 'qlora'")

NF4 = Quantization(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
PROMPT = (BOS, 7, 8, 9)


def sample(source, adapter, engine):
    async def group():
        config = GeneratorsConfig(engine=engine, dtype="float32", max_model_len=64)
        running, policy = build_engine(EngineSpec(source, config, LORA["r"])), PolicyVersion("run", 1, 0)
        try:
            await running.load_files(policy, adapter)
            return [
                g async for g in running.generate(policy, [Request(0, Prompt(PROMPT), Sampling(4, 8, 1.0, (EOS,)), 1)])
            ]
        finally:
            running.close()

    return asyncio.run(group())[0].completions


@torch.no_grad()
def gap(model, completions):
    return max((plain_logprobs(model, PROMPT, c.ids) - torch.tensor(c.logprobs)).abs().max() for c in completions)


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.long])])
def test_the_sampler_the_learner_and_a_merged_model_share_the_rounded_base(tiny_model, tmp_path, engine):
    source, adapter = ModelSource(str(tiny_model), quantization=NF4), tmp_path / "checkpoint-1"
    options = LearnerOptions(**OPTIONS | {"beta": 0.1, "learning_rate": 0.5, "gradient_checkpointing": True})
    spec = LearnerSpec(source, LoraSection(**LORA), options, 2, tmp_path)
    learner = Learner(spec, make_tokenizer())
    learner.start()
    steps = learner.train_on(Batch.of(as_sampled_by(make_model(), random_samples())))
    learner.snapshot().write(tmp_path)
    completions = sample(source, adapter, engine)
    steps += learner.train_on(Batch.of([Sample(completion, 1.0) for completion in completions]))

    assert any(parameter.dtype == torch.uint8 for parameter in learner.model.parameters())
    assert steps[1]["sampling/sampling_logp_difference/max"] < 1e-3
    assert steps[0]["kl"] == pytest.approx(0, abs=1e-6) and steps[1]["kl"] > 1e-4
    assert gap(PeftModel.from_pretrained(make_model(), adapter), completions) > 0.05
    merged = PeftModel.from_pretrained(load_base(source, "float32"), adapter).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert gap(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), completions) < 1e-3


def test_a_model_saved_in_4_bits_loads_as_the_one_rounded_here(tiny_model, tmp_path):
    source = ModelSource(str(tiny_model), quantization=NF4)
    load_base(source, "float32", packed=True).save_pretrained(tmp_path)
    saved, rounded = load_base(ModelSource(str(tmp_path)), "float32"), load_base(source, "float32")
    torch.testing.assert_close(saved.state_dict(), rounded.state_dict())


def test_a_config_object_is_read_as_its_options():
    given = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    expected = Quantization(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16")
    assert ModelInit(quantization_config=given).quantization_config == expected


@pytest.mark.parametrize("optim", ["adamw_8bit", "paged_adamw_8bit"])
def test_an_8_bit_optimiser_resumes_to_the_same_weights(tiny_model, tmp_path, optim):
    batch = Batch.of(as_sampled_by(make_model(), random_samples()))
    options = {"optim": optim, "learning_rate": 1e-3, "steps": 2, "save": True}
    whole = Harness(tiny_model, tmp_path / "whole", **options).run(batch, batch)
    checkpoint = tmp_path / "whole/checkpoint-1"
    resumed = Harness(tiny_model, tmp_path / "resumed", resume_from=checkpoint, **options).run(batch)

    states = whole.learner.optimizer.state.values()
    assert any(state["state1"].dtype == torch.uint8 for state in states)
    ours, expected = (load_file(run.published[-1] / "model.safetensors") for run in (resumed, whole))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
