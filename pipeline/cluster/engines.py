"""Deciding each `auto` in a section that describes generators."""

import logging

from actors.errors import InputError
from actors.generation.config import GeneratorsConfig
from actors.generation.vllm_engine import check_extra_arguments
from pipeline.cluster.hardware import Hardware

log = logging.getLogger("grpo")

_VLLM_ONLY = ("gpu_memory_utilization", "vllm_args")


def decide_engine(
    section: GeneratorsConfig, key: str, hardware: Hardware, memory: float, longest: int
) -> GeneratorsConfig:
    """`key` is the section's name. `memory` and `longest` are vLLM's share of a GPU and its context, by default."""
    engine, on_gpu = section.engine, hardware.gpus > 0
    if engine == "auto":
        engine = "vllm" if on_gpu and hardware.has_vllm else "transformers"
        if on_gpu and not hardware.has_vllm:
            log.warning("vLLM is not installed, so generation will be slow. Install this package's extra 'vllm'.")
    decided = {"engine": engine, "dtype": "float32" if section.dtype == "auto" and not on_gpu else section.dtype}
    if engine == "transformers":
        if section.tensor_parallel > 1:
            raise InputError(f"{key}.tensor_parallel needs vLLM. Install it and use engine vllm, or set this to 1.")
        for name in _VLLM_ONLY:
            if getattr(section, name):
                log.warning("%s.%s is for vLLM, and this run uses the transformers engine.", key, name)
        return section.model_copy(update=decided)

    if not hardware.has_vllm:
        raise InputError(
            f"{key}.engine is vllm, which is not installed. Install this package's extra 'vllm', or set "
            f"{key}.engine=transformers."
        )
    check_extra_arguments(section.vllm_args, key)
    return section.model_copy(
        update={
            **decided,
            "max_model_len": section.max_model_len or longest,
            "gpu_memory_utilization": section.gpu_memory_utilization or (memory if on_gpu else None),
        }
    )
