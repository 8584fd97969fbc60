"""The main engine: vLLM's `AsyncLLM`, inside the actor."""

import asyncio
import dataclasses
import itertools
import os
import shutil
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from actors.errors import InputError, suggest
from actors.generation.config import EngineSpec
from actors.model.loading import is_adapter_tensor, load_base, quieten_libraries
from actors.model.saving import copy_side_files, side_files
from actors.model.weight_files import ADAPTER_FILES, stored_tensors
from actors.runtime.scratch import scratch_folder
from actors.types import Completion, Group, PolicyVersion, Request

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that max_lora_rank takes


def engine_arguments(spec: EngineSpec) -> dict[str, Any]:
    """The keywords of `AsyncEngineArgs`."""
    config = spec.config
    arguments = {
        "model": spec.source.base,
        **spec.source.hub_options,
        "dtype": config.dtype,
        "tensor_parallel_size": config.tensor_parallel or 1,
        "enable_prefix_caching": True,
        "logprobs_mode": "processed_logprobs",  # after temperature, as the learner computes them
        "generation_config": "vllm",
        "skip_tokenizer_init": True,
        "disable_log_stats": True,
        "worker_extension_cls": "actors.generation.vllm_worker.WeightUpdates",
    }
    if arguments["tensor_parallel_size"] != 1:
        arguments["distributed_executor_backend"] = "mp"  # this actor already holds the GPUs
    if config.max_model_len is not None:
        arguments["max_model_len"] = config.max_model_len
    if config.gpu_memory_utilization is not None:
        arguments["gpu_memory_utilization"] = config.gpu_memory_utilization
    if spec.lora_rank is not None:
        rank = min(rank for rank in LORA_RANKS if rank >= spec.lora_rank)
        arguments |= {"enable_lora": True, "max_lora_rank": rank, "max_loras": spec.live_versions}
    return arguments | config.vllm_args


def check_extra_arguments(names: Iterable[str], section: str = "generators") -> None:
    for name in names:
        from vllm import AsyncEngineArgs

        if name not in (known := {field.name for field in dataclasses.fields(AsyncEngineArgs)}):
            raise InputError(f"{section}.vllm_args.{name}: unknown key. {suggest(name, known)}")


class VllmEngine:
    """Hands each request to vLLM at once, which batches and schedules them by itself."""

    def __init__(self, spec: EngineSpec) -> None:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        from vllm import AsyncEngineArgs
        from vllm.platforms import current_platform
        from vllm.v1.engine.async_llm import AsyncLLM

        self._cleanup = ExitStack()
        if "quantization" in spec.config.vllm_args:  # vLLM rounds the original in its own way
            spec = dataclasses.replace(spec, source=dataclasses.replace(spec.source, quantization=None))
        if spec.source.quantization or spec.source.is_converted:
            spec = _with_learners_base(spec, self._cleanup.enter_context(scratch_folder()))
        arguments = engine_arguments(spec)
        if current_platform.is_cpu():
            # Left alone, each CPU engine pins itself to the same cores and claims most of the machine's memory.
            os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
            if not arguments.keys() & {"gpu_memory_utilization", "kv_cache_memory_bytes"}:
                os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
            arguments.setdefault("enforce_eager", True)
        self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
        self._uses_adapters = spec.lora_rank is not None
        self._adapters: dict[PolicyVersion, Any] = {}  # a LoRARequest, or None for whole weights
        self._ids = itertools.count(1)
        self.progress = 0

    async def serve_base(self, policy: PolicyVersion) -> None:
        self._adapters[policy] = None

    async def load_files(self, policy: PolicyVersion, folder: Path) -> None:
        if self._uses_adapters:
            from vllm.lora.request import LoRARequest

            # vLLM caches weights by id and prefixes by name and path, so all three are new for each policy.
            adapter = LoRARequest(str(policy), next(self._ids), str(self._without_embeddings(folder)))
            if not await self._llm.add_lora(adapter):
                raise RuntimeError(f"vLLM did not accept the adapter of {policy}")
            self._adapters[policy] = adapter
            return
        self._adapters.clear()
        await self._llm.pause_generation(mode="wait", clear_cache=False)
        await self._llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        await self._llm.collective_rpc("repack_tied_head")
        if not await self._llm.reset_prefix_cache():
            raise RuntimeError(f"vLLM kept prefixes computed with the weights before {policy}")
        await self._llm.resume_generation()
        self._adapters[policy] = None

    async def generate(self, policy: PolicyVersion, requests: Sequence[Request]) -> AsyncIterator[Group]:
        adapter = self._adapters[policy]
        tasks = [asyncio.create_task(self._group(policy, adapter, request)) for request in requests]
        try:
            for task in asyncio.as_completed(tasks):
                yield await task
        finally:
            for unfinished in tasks:
                unfinished.cancel()

    async def release(self, policy: PolicyVersion) -> None:
        if adapter := self._adapters.pop(policy, None):
            await self._llm.remove_lora(adapter.lora_int_id)

    def close(self) -> None:
        self._llm.shutdown()
        self._cleanup.close()

    def _without_embeddings(self, adapter: Path) -> Path:
        """A checkpoint's adapter may hold embeddings. vLLM refuses those, and its base model has them already."""
        from safetensors.torch import load_file, save_file

        file = adapter / ADAPTER_FILES[0]
        if not file.exists() or all(map(is_adapter_tensor, stored_tensors(file))):
            return adapter
        copy = self._cleanup.enter_context(scratch_folder())
        tensors = {name: tensor for name, tensor in load_file(file).items() if is_adapter_tensor(name)}
        save_file(tensors, copy / file.name)
        shutil.copy(adapter / "adapter_config.json", copy)
        return copy

    async def _group(self, policy: PolicyVersion, adapter: Any, request: Request) -> Group:
        from vllm import SamplingParams, TokensPrompt
        from vllm.sampling_params import RequestOutputKind

        sampling = request.sampling
        parameters = SamplingParams(
            n=sampling.count if sampling.temperature else 1,  # vLLM refuses several greedy completions
            seed=request.seed,
            temperature=sampling.temperature,
            max_tokens=sampling.max_tokens,
            stop_token_ids=list(sampling.stop_ids),
            allowed_token_ids=list(sampling.choices) or None,
            ignore_eos=True,  # the stop ids above are the only ones
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        prompt = TokensPrompt(prompt_token_ids=list(request.prompt.ids))
        stream = self._llm.generate(prompt, parameters, f"group-{next(self._ids)}", lora_request=adapter)
        (result,) = [result async for result in stream]
        self.progress += 1
        outputs = sorted(result.outputs, key=lambda output: output.index)
        completions = tuple(_completion(request, output, policy.version) for output in outputs)
        return Group(request.id, completions * (sampling.count // parameters.n))


def _with_learners_base(spec: EngineSpec, folder: Path) -> EngineSpec:
    """Save the base as the learner loads it, and give that to vLLM as an ordinary model.

    vLLM has bitsandbytes only as a plugin, cannot update weights in MXFP4 or FP8, and ignores an adapter's embeddings.
    """
    quieten_libraries()
    load_base(spec.source, spec.config.dtype).save_pretrained(folder)
    copy_side_files(side_files(spec.source), folder)
    return dataclasses.replace(spec, source=dataclasses.replace(spec.source, base=str(folder), revision=None))


def _completion(request: Request, output: Any, version: int) -> Completion:
    if output.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a completion early, with the reason {output.finish_reason!r}")
    logprobs = [candidates[token].logprob for token, candidates in zip(output.token_ids, output.logprobs, strict=True)]
    return Completion.sampled(request, list(output.token_ids), logprobs, version)
