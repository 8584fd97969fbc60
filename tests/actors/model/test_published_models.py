"""Models as they are published, through a real engine and a real learner that feed each other."""

import asyncio
import json
import shutil
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Llama4Config, Llama4ForConditionalGeneration

from actors.errors import RunError
from actors.generation.config import EngineSpec, GeneratorsConfig
from actors.generation.engine import build_engine
from actors.learning.build import trl_arguments
from actors.learning.checks import check_learner, checked_lora_config
from actors.learning.config import LearnerOptions, LearnerSpec, LoraSection
from actors.learning.trainer import Learner
from actors.model.loading import ModelSource, load_base
from actors.model.quantization import Quantization
from actors.model.saving import check_saved
from actors.types import Batch, PolicyVersion, Prompt, Request, Sample, Sampling
from pipeline.inputs.model import inspect_source
from tests import tiny
from tests.learners import LORA, Harness, as_sampled_by, random_samples
from tests.tiny import BOS, EOS, VOCABULARY, make_model, make_tokenizer, save_model

GAP = "sampling/sampling_logp_difference/max"
SAMPLING = Sampling(4, 5, 0.8, (EOS,))
REQUESTS = [Request(0, Prompt((BOS, 5, 6, 7, 8, 9, 10)), SAMPLING, 1), Request(1, Prompt((BOS, 11, 12)), SAMPLING, 2)]
OPTIONS = {"num_generations": 4, "temperature": 0.8, "learning_rate": 1e-3, "beta": 0.1}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
WITH_VLLM = ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.long])]


class Loop:
    """Two steps, the second sampled with the weights of the first. It saves `checkpoint-2`."""

    def __init__(self, source, folder, lora=None, engine="transformers", dtype="float32", tokenizer=None, **options):
        section, self.tokenizer = lora and LoraSection(**lora), tokenizer or make_tokenizer()
        self.spec = LearnerSpec(source, section, LearnerOptions(**OPTIONS | options), 2, folder)
        self.spec = replace(self.spec, generator_dtype=dtype, max_sampler_gap=0.1)
        self.checkpoint, self.metrics = folder / "checkpoint-2", []
        rank = LORA["r"] if lora or source.adapter else None
        self.engine_spec = EngineSpec(source, GeneratorsConfig(engine=engine, dtype=dtype, max_model_len=64), rank)

    def run(self):
        with asyncio.Runner() as self._runner:
            self._runner.run(self._start())
            try:
                self.learner = Learner(self.spec, self.tokenizer)
                self.learner.start()
                for version in range(2):
                    self.published = self.spec.output_dir / f"published-{version}"
                    self.published.mkdir(parents=True)
                    list(self.learner.write_weights(self.published))
                    self.metrics += self.learner.train_on(Batch.of(self._runner.run(self._sample(version))))
                self.learner.snapshot().write(self.spec.output_dir)
                if self.engine_spec.lora_rank:  # as grpo eval does
                    self._runner.run(self._engine.load_files(PolicyVersion("run", 2, 0), self.checkpoint))
            finally:
                self._engine.close()
        return self

    def assert_trains(self):
        assert max(step[GAP] for step in self.metrics) < 2e-3
        assert self.metrics[0]["kl"] < 1e-8 < self.metrics[1]["kl"]

    async def _start(self):
        self._engine = build_engine(self.engine_spec)

    async def _sample(self, version):
        await self._engine.load_files(policy := PolicyVersion("run", 1, version), self.published)
        groups = [group async for group in self._engine.generate(policy, REQUESTS)]
        return [Sample(each, n - 1.5) for group in groups for n, each in enumerate(group.completions)]


def dtypes(file):
    return {tensor.dtype for tensor in load_file(file).values()}


# Precision


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "auto"])
def test_small_updates_survive_in_a_model_given_in_16_bits(tmp_path, dtype):
    model = make_model().bfloat16()
    model.save_pretrained(tmp_path / "model")
    batch = Batch.of(as_sampled_by(model.float(), random_samples()))
    options = {"optim": "adamw_torch", "learning_rate": 1e-6, "model_init_kwargs": {"dtype": dtype}}
    Harness(tmp_path / "model", tmp_path, save=True, **options).run(batch)

    name = "model.layers.0.mlp.up_proj.weight"
    change = load_file(tmp_path / "checkpoint-1/model.safetensors")[name] - model.get_parameter(name)
    assert change.abs().median().item() == pytest.approx(1e-6, rel=0.02)  # Adam's first step is the rate
    assert dtypes(tmp_path / "checkpoint-1/model.safetensors") == {torch.float32}


@pytest.mark.parametrize(
    ("options", "has_bfloat16", "expected"),
    [
        ({"model_init_kwargs": {"dtype": "bfloat16"}, "bf16": False}, True, (True, False)),
        ({"model_init_kwargs": {"dtype": "float16"}}, False, (False, True)),
        ({"model_init_kwargs": {"dtype": "float16"}}, True, (True, False)),
        ({"bf16": False}, True, (False, False)),
        ({"fp16": True}, True, (False, True)),
    ],
)
def test_a_gpu_still_computes_in_16_bits(tiny_model, tmp_path, monkeypatch, options, has_bfloat16, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    monkeypatch.setattr("actors.learning.build.GRPOConfig", dict)  # the real one looks for the GPU
    spec = LearnerSpec(ModelSource(str(tiny_model)), None, LearnerOptions(**options), 1, tmp_path, on_gpu=True)
    arguments = trl_arguments(spec)
    assert (arguments["bf16"], arguments["fp16"]) == expected


def test_generators_get_whole_weights_in_their_own_type_without_a_false_alarm(tmp_path):
    source = ModelSource(str(save_model(tmp_path / "model", "mixtral", **EXPERTS)))
    loop = Loop(source, tmp_path, dtype="bfloat16").run()
    assert loop.metrics[0][GAP] > 2e-3
    assert {t.dtype for t in load_file(loop.published / "model.safetensors").values() if t.ndim > 1} == {torch.bfloat16}
    assert dtypes(loop.checkpoint / "model.safetensors") == {torch.float32}


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs the extra 'qlora'")
def test_an_adapter_on_a_4_bit_base_stays_float32_under_bf16(tiny_model, tmp_path, monkeypatch):
    def as_on_a_gpu(spec):
        arguments = trl_arguments(spec)
        arguments.bf16 = True
        return arguments

    monkeypatch.setattr("actors.learning.trainer.trl_arguments", as_on_a_gpu)
    tiny.save_adapter_with_added_tokens(adapter := tmp_path / "adapter", tiny_model)
    source = ModelSource(str(tiny_model), str(adapter), quantization=Quantization(load_in_4bit=True))
    loop = Loop(source, tmp_path).run()
    loop.assert_trains()
    given, first = (load_file(folder / "adapter_model.safetensors") for folder in (adapter, tmp_path / "published-0"))
    torch.testing.assert_close(first, {name: given[name] for name in first}, rtol=0, atol=0)


# Weights and files


@pytest.mark.parametrize("save", [tiny.save_mxfp4, tiny.save_fp8])
def test_a_model_published_in_mxfp4_or_fp8_trains_and_is_saved_whole(tmp_path, save):
    source = ModelSource(str(save(tmp_path / "model")))
    loop = Loop(source, tmp_path)
    check_learner(loop.spec, None)
    loop.run().assert_trains()
    saved = AutoModelForCausalLM.from_pretrained(loop.checkpoint)
    torch.testing.assert_close(saved.state_dict(), loop.learner.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(saved.state_dict(), load_base(source, "float32").state_dict(), rtol=0, atol=3e-3)


@pytest.mark.vllm
@pytest.mark.long
def test_vllm_serves_and_updates_a_model_published_in_fp8(tmp_path):
    found = inspect_source(ModelSource(str(tiny.save_fp8(tmp_path / "model", "qwen3"))))
    Loop(found.source, tmp_path, engine="vllm").run().assert_trains()


@pytest.mark.parametrize("engine", WITH_VLLM)
def test_an_adapter_with_added_tokens_trains_and_keeps_its_embeddings(tmp_path, engine):
    base = save_model(tmp_path / "base", tie_word_embeddings=False)
    before = tiny.save_adapter_with_added_tokens(tmp_path / "adapter", base)
    found = inspect_source(ModelSource(str(base), str(tmp_path / "adapter")))
    loop = Loop(found.source, tmp_path, engine=engine, tokenizer=found.tokenizer)
    check_learner(loop.spec, found.adapter)
    loop.run().assert_trains()
    after = AutoPeftModelForCausalLM.from_pretrained(loop.checkpoint)
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        assert torch.equal(getattr(after, layer)().weight, getattr(before, layer)().weight)


def test_a_saved_model_that_lacks_a_weight_is_an_error(tiny_model, tmp_path):
    weights = load_file(shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors")
    del weights["model.norm.weight"]
    with pytest.raises(RunError, match=r"nothing is stored for model\.norm\.weight"):
        check_saved(make_model(), tiny.rewrite(tmp_path / "model", weights))
    with pytest.raises(RunError, match=r"nothing is stored for model\.norm\.weight"):
        load_base(ModelSource(str(tmp_path / "model")), "float32")


def test_a_checkpoint_loads_whatever_was_odd_in_the_models_settings(tiny_model, tmp_path):
    model, tokenizer = shutil.copytree(tiny_model, tmp_path / "model"), make_tokenizer()
    (model / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_p": 0.9}))
    tokenizer.add_special_tokens({"pad_token": "<pad>"})  # the embeddings have no row for it
    loop = Loop(ModelSource(str(model)), tmp_path, tokenizer=tokenizer).run()
    assert AutoModelForCausalLM.from_pretrained(loop.checkpoint).num_parameters() == make_model().num_parameters()


# Architectures


@pytest.mark.parametrize("lora", [None, LORA | {"exclude_modules": ["router"]}], ids=["full", "lora"])
def test_llama_4_trains_on_text_and_keeps_its_processor(tmp_path, lora):
    text = {"hidden_size": 32, "intermediate_size": 32, "intermediate_size_mlp": 32}
    text |= {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {"head_dim": 16, "num_local_experts": 2, "no_rope_layers": [1, 0], "initializer_range": 0.1}
    vision = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
    torch.manual_seed(0)
    Llama4ForConditionalGeneration(Llama4Config(text_config=text, vision_config=vision)).save_pretrained(tmp_path / "m")
    (tmp_path / "m/preprocessor_config.json").write_text('{"max_patches": 16}')

    loop = Loop(ModelSource(str(tmp_path / "m")), tmp_path, lora)
    check_learner(loop.spec, lora and checked_lora_config(loop.spec.lora))
    loop.run().assert_trains()
    assert (loop.checkpoint / "preprocessor_config.json").read_text() == '{"max_patches": 16}'


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        pytest.param("minimax", EXPERTS, id="a cache with a state beside it"),
        pytest.param("rwkv", {"attention_hidden_size": 128}, id="a state in place of a cache"),
        pytest.param("roberta", {"is_decoder": True, "pad_token_id": 2}, id="own positions, layers in the head"),
        pytest.param("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, id="dynamic rope"),
    ],
)
def test_unusual_architectures_train(tmp_path, model_type, options):
    Loop(ModelSource(str(save_model(tmp_path / "model", model_type, **options))), tmp_path).run().assert_trains()


# The first batch


def test_a_sampler_with_another_model_stops_the_run_before_any_update(tiny_model, tmp_path):
    loop = Loop(ModelSource(str(tiny_model)), tmp_path, LORA)
    other = save_model(tmp_path / "other", rope_parameters={"rope_type": "linear", "factor": 8.0})
    loop.engine_spec = replace(loop.engine_spec, source=ModelSource(str(other)))
    with pytest.raises(RunError, match="the sampler and the learner compute different models"):
        loop.run()
    assert loop.learner.state.global_step == 0


def test_the_first_batch_is_checked_even_if_it_teaches_nothing(tiny_model, tmp_path):
    flat = [replace(sample, advantage=0.0) for sample in as_sampled_by(make_model(), random_samples(), noise=0.3)]
    spec = LearnerSpec(ModelSource(str(tiny_model)), None, LearnerOptions(), 1, tmp_path, max_sampler_gap=0.1)
    learner = Learner(spec, make_tokenizer())
    learner.start()
    with pytest.raises(RunError, match=r"differ by 0\.2\d* or more per token"):
        learner.train_on(Batch.of(flat))
