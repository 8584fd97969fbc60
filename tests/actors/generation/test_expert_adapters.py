"""LoRA on the experts of a mixture of experts, which peft stores fused: one pair of matrices for all experts."""

import os
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from peft import get_peft_model
from peft.tuners.lora import ParamWrapper

from actors.errors import InputError
from actors.generation.config import EngineSpec, GeneratorsConfig
from actors.generation.vllm_engine import engine_arguments
from actors.learning.checks import check_learner, checked_lora_config, splits_experts
from actors.learning.config import LoraSection
from actors.model.loading import ModelSource, load_adapter, load_base
from pipeline.inputs.model import inspect_source
from tests.actors.model.test_published_models import Loop
from tests.tiny import make_family, make_tokenizer, nudge, plain_logprobs

ALL_LINEAR = {"r": 8, "lora_alpha": 24, "target_modules": "all-linear"}
BY_NAME = {"r": 8, "target_modules": ["q_proj"], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}


def saved(folder, model_type, **options):
    make_family(model_type, **options).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return ModelSource(str(folder))


def checked(source, lora, folder):
    """The starting model, once its new adapter has been through the checks."""
    model = replace(inspect_source(source), adapter=checked_lora_config(LoraSection(**lora)))
    check_learner(Loop(source, folder, lora).spec, model.adapter)
    return model


def test_they_train_with_the_transformers_engine_and_merge(tmp_path):
    source = saved(tmp_path / "model", "qwen3_moe")
    loop = Loop(source, tmp_path, ALL_LINEAR).run()
    loop.assert_trains()
    merged = load_adapter(load_base(source, "float32"), str(loop.checkpoint)).merge_and_unload()  # as in grpo export
    merged.save_pretrained(tmp_path / "merged")
    merged, base = (load_base(each, "float32") for each in (ModelSource(str(tmp_path / "merged")), source))
    for name in ("experts.gate_up_proj", "experts.down_proj", "gate.weight"):
        assert not torch.equal(*(model.get_parameter(f"model.layers.0.mlp.{name}") for model in (merged, base)))
    ours, learners = (plain_logprobs(model, (5, 6, 7), (8, 9)) for model in (merged, loop.learner.model))
    torch.testing.assert_close(ours, learners, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("targets", "rank", "is_split"),
    [("all-linear", 16, False), (["q_proj"], 8, False), (["down_proj"], 8, True), (["gate_proj", "up_proj"], 16, True)],
)
def test_the_plan_sees_what_peft_makes_of_the_targets(tmp_path, targets, rank, is_split):
    model = checked(saved(tmp_path / "model", "qwen3_moe"), ALL_LINEAR | {"target_modules": targets}, tmp_path)
    assert (model.lora_rank, splits_experts(model.adapter)) == (rank, is_split)


@pytest.mark.parametrize(
    ("model_type", "targets"), [("qwen3_moe", ["down_proj", "upp_proj"]), ("gpt_oss", ["q_proj", "down_proj"])]
)
def test_a_target_that_peft_would_pass_over_is_refused(tmp_path, model_type, targets):
    with pytest.raises(InputError, match=f"has no '{targets[1]}'"):
        checked(saved(tmp_path / "model", model_type), ALL_LINEAR | {"target_modules": targets}, tmp_path)


@contextmanager
def in_vllm(source, lora, folder):
    """Gives peft's model, and vLLM's with that adapter loaded by the manager that a worker has.

    No pass can run, because vLLM applies LoRA to experts in kernels that its CPU build lacks.
    """
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import cleanup_dist_env_and_memory, init_distributed_environment, initialize_model_parallel
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
    from vllm.model_executor.model_loader.utils import initialize_model

    from actors.generation.vllm_worker import WeightUpdates

    adapted = nudge(get_peft_model(load_base(source, "float32"), checked_lora_config(LoraSection(**lora))), scale=0.1)
    adapted.save_pretrained(folder / "adapter")
    rank = checked(source, lora, folder).lora_rank
    spec = EngineSpec(
        source, GeneratorsConfig(engine="vllm", dtype="float32", tensor_parallel=1, max_model_len=64), rank
    )
    config = EngineArgs(**engine_arguments(spec), enforce_eager=True).create_engine_config()
    with (
        set_current_vllm_config(config),
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1"),
    ):
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        try:
            initialize_model_parallel()
            model = initialize_model(config)
            for module in model.modules():
                if hasattr(module, "w13_weight"):
                    module.quant_method.process_weights_after_loading(module)
            manager = LRUCacheWorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
            manager.create_lora_manager(model, config)
            worker = SimpleNamespace(model_runner=SimpleNamespace(lora_manager=manager))
            yield adapted, model, WeightUpdates.load_adapter(worker, "policy", 1, str(folder / "adapter"))
        finally:
            cleanup_dist_env_and_memory()


@pytest.mark.vllm
@pytest.mark.parametrize(("model_type", "lora"), [("qwen3_moe", ALL_LINEAR), ("gpt_oss", BY_NAME)])
def test_vllm_holds_the_same_change_to_each_expert_as_peft(tmp_path, model_type, lora):
    source = saved(tmp_path / "model", model_type, rope_parameters=None)  # vLLM's gpt-oss needs the default, YaRN
    with in_vllm(source, lora, tmp_path) as (adapted, served, ignored):
        assert not ignored
        wrappers = [each for each in adapted.base_model.model.model.layers[1].modules() if type(each) is ParamWrapper]
        expected = {each.parameter_name: each.get_delta_weight("default").detach() for each in wrappers}
        block = served.model.layers[1].mlp
        experts = block.experts
        gate, up = (b[0] @ a[0] for a, b in zip(experts.w13_lora_a_stacked, experts.w13_lora_b_stacked, strict=True))
        down = experts.w2_lora_b_stacked[0][0] @ experts.w2_lora_a_stacked[0][0]  # (experts, outputs, inputs)
        if model_type == "gpt_oss":  # its weights are transposed, and gate and up take turns
            actual = {"gate_up_proj": torch.stack([gate, up], dim=2).flatten(1, 2).mT, "down_proj": down.mT}
        else:
            router = block.gate.lora_b_stacked[0][0, 0] @ block.gate.lora_a_stacked[0][0, 0]
            actual = {"gate_up_proj": torch.cat([gate, up], dim=1), "down_proj": down, "weight": router}
        torch.testing.assert_close(actual, expected)


@pytest.mark.vllm
def test_experts_that_vllm_names_differently_are_found_out(tmp_path):
    with in_vllm(saved(tmp_path / "model", "mixtral"), ALL_LINEAR, tmp_path) as (_, _, ignored):
        assert "model.layers.0.mlp.experts" in ignored


ON_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and --gpu")


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, ON_A_GPU])])
def test_an_engine_in_bfloat16_samples_from_the_learners_experts(tmp_path, engine):
    source = saved(tmp_path / "model", "qwen3_moe", moe_intermediate_size=128, head_dim=64)
    lora = {
        "r": 4,
        "lora_alpha": 32,
        "target_modules": ["gate_proj", "up_proj", "down_proj"],
        "init_lora_weights": False,
    }
    first = Loop(source, tmp_path, lora, engine, "bfloat16").run().metrics[0]
    assert first["kl"] > 0.1, "an engine that ignored this adapter would pass"
    assert first["sampling/sampling_logp_difference/mean"] < 0.15
