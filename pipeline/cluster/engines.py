"""Choosing the engine and its settings, for the policy's generators and for the judges that the run serves."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from actors.errors import InputError
from actors.generation.config import EngineSpec, GeneratorsConfig
from actors.generation.vllm_engine import check_extra_arguments
from actors.model.loading import ModelSource
from actors.model.tokenizer import pickle_tokenizer
from actors.runtime.placement import Placement
from pipeline.cluster.hardware import Hardware
from pipeline.cluster.shipping import with_driver_files
from pipeline.inputs.judges import JudgeModel
from pipeline.sizing.batch_size import BatchSize
from pipeline.sizing.generators import GeneratorSize
from pipeline.sizing.model_shape import ModelShape

log = logging.getLogger("grpo")

_VLLM_ONLY = ("gpu_memory_utilization", "vllm_args")
_JUDGE_CONTEXT = 8192  # tokens by default, because vLLM will not start without memory for one whole context


@dataclass(frozen=True)
class ServedJudge:
    """A judge that has no URL, so the run starts generators for it."""

    model: JudgeModel
    engine: EngineSpec
    placement: Placement

    @classmethod
    def of(cls, model: JudgeModel, size: GeneratorSize, placement: Placement) -> "ServedJudge":
        source, tokenizer = with_driver_files(size.shape.source), pickle_tokenizer(model.tokenizer)
        return cls(model, EngineSpec(source, size.config, lora_rank=None, tokenizer=tokenizer), placement)


def wanted_judges(
    models: Sequence[JudgeModel], section: GeneratorsConfig, hardware: Hardware
) -> tuple[GeneratorSize, ...]:
    """Each is sized for two requests that fill its context, which is room for many of the usual length."""
    sizes = []
    for model in models:
        longest = section.max_model_len or min(model.context_length or _JUDGE_CONTEXT, _JUDGE_CONTEXT)
        config = decide_engine(section, "judge_generators", hardware).model_copy(update={"max_model_len": longest})
        sizes.append(GeneratorSize(ModelShape(ModelSource(model.name)), config, BatchSize(2, 1, longest, longest, 0)))
    return tuple(sizes)


def decide_engine(section: GeneratorsConfig, key: str, hardware: Hardware) -> GeneratorsConfig:
    """Replace each `auto` in the section named `key`."""
    engine, on_gpu = section.engine, hardware.gpus > 0
    if engine == "auto":
        engine = "vllm" if on_gpu and hardware.has_vllm else "transformers"
        if on_gpu and not hardware.has_vllm:
            log.warning("vLLM is not installed, so generation will be slow. Install this package's extra 'vllm'.")
    if engine == "transformers":
        if (section.tensor_parallel or 1) > 1:
            raise InputError(f"{key}.tensor_parallel needs vLLM. Install it and use engine vllm, or set this to 1.")
        for name in _VLLM_ONLY:
            if getattr(section, name):
                log.warning("%s.%s is for vLLM, and this run uses the transformers engine.", key, name)
    elif not hardware.has_vllm:
        raise InputError(
            f"{key}.engine is vllm, which is not installed. Install this package's extra 'vllm', or set "
            f"{key}.engine=transformers."
        )
    elif find_spec("vllm"):  # a laptop that plans for a cluster may lack it
        check_extra_arguments(section.vllm_args, key)
    dtype = "float32" if section.dtype == "auto" and not on_gpu else section.dtype
    return section.model_copy(update={"engine": engine, "dtype": dtype})
