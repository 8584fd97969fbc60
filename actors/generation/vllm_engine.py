"""The main engine: vLLM's `AsyncLLM`, inside the actor."""

import asyncio
import dataclasses
import itertools
import os
import shutil
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from actors.errors import InputError, RunError, suggest
from actors.generation.config import EngineSpec
from actors.generation.vllm_sampling import keep_prompts_from_stop_strings, report_candidates, sampling_params
from actors.generation.vllm_weights import BACKEND, WholeWeights
from actors.model.loading import is_adapter_tensor, load_base, quieten_libraries
from actors.model.saving import copy_side_files, side_files
from actors.model.tokenizer import unpickle_tokenizer
from actors.model.weight_files import ADAPTER_FILES, stored_tensors
from actors.runtime.scratch import scratch_folder
from actors.types import Completion, Group, PartialCompletion, PolicyVersion, Request, Sampling
from actors.weights.transfer import Rendezvous

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that max_lora_rank takes
_DYING_S = 20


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
        "max_logprobs": -1,  # a token's candidates are read from them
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
        arguments["enable_mixed_moe_lora_format"] = True  # or it would expect an adapter for each expert
    else:
        arguments["weight_transfer_config"] = {"backend": BACKEND}
    return arguments | config.vllm_args


def lora_request(name: str, number: int, folder: Path) -> Any:
    from vllm.lora.request import LoRARequest

    return LoRARequest(name, number, str(folder), is_3d_lora_weight=True)  # peft saves all experts in one tensor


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
        is_converted = bool(spec.source.quantization or spec.source.is_converted)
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
        if spec.sleeps and current_platform.is_sleep_mode_available():
            arguments["enable_sleep_mode"] = True
        self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
        report_candidates(self._llm.output_processor)
        keep_prompts_from_stop_strings(self._llm.output_processor)
        self._pickled_tokenizer = spec.tokenizer  # the run's, which may differ from the model's; for stop strings
        self._whole = WholeWeights(self._llm, not is_converted, self._advance) if spec.updates_in_place else None
        self._adapters: dict[PolicyVersion, Any] = {}  # a LoRARequest, or None for the base
        self._ids = itertools.count(1)
        self._changing = asyncio.Lock()  # the weights, or between sleeping and waking
        self._is_asleep = False
        self.progress = 0  # tokens sampled, and layers received
        self.ended = 0  # completions

    async def serve_base(self, policy: PolicyVersion) -> None:
        if self._whole:
            async with self._loading():
                await self._whole.load_files(policy, None)
        else:
            self._adapters[policy] = None

    async def load_files(self, policy: PolicyVersion, folder: Path) -> None:
        async with self._loading():
            if self._whole:
                return await self._whole.load_files(policy, folder)
            # vLLM caches weights by id and prefixes by name and path, so all three are new for each policy.
            name, number, folder = str(policy), next(self._ids), self._without_embeddings(folder)
            ignored, *_ = await self._llm.collective_rpc("load_adapter", args=(name, number, str(folder)))
            if ignored:
                raise RunError(
                    f"vLLM has another name for {ignored[0]}, and would ignore its adapter. Set lora.target_modules to "
                    "the attention's projections, as in [q_proj, k_proj, v_proj, o_proj]."
                )
            self._adapters[policy] = lora_request(name, number, folder)

    async def receive_stream(
        self, policy: PolicyVersion, layers: int, new_group: Rendezvous | None, first_rank: int
    ) -> str | None:
        assert self._whole
        async with self._loading():
            return await self._whole.receive_stream(policy, layers, new_group, first_rank)

    async def sleep(self) -> None:
        """Give up the GPU's memory until the next weights or request. No request may be running."""
        async with self._changing:
            if not self._is_asleep:
                # Level 1 keeps the weights in host memory, so the engine can wake without being sent any.
                await self._llm.sleep(level=1)
                self._is_asleep = True

    def check_alive(self) -> None:
        """When vLLM's core dies, requests fail, but a call that loads weights would wait for ever."""
        if self._llm.errored:
            raise self._llm.dead_error

    async def generate(self, policy: PolicyVersion, requests: Sequence[Request]) -> AsyncIterator[Group]:
        if self._is_asleep:
            async with self._loading():
                pass
        if self._whole and not self._whole.serves(policy, all(request.takes_updates for request in requests)):
            raise KeyError(policy)
        adapter = None if self._whole else self._adapters[policy]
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

    @asynccontextmanager
    async def _loading(self) -> AsyncIterator[None]:
        """Wakes the engine. Its cache comes back last, because loading needs memory of its own."""
        async with self._changing:
            if self._is_asleep:
                await self._llm.wake_up(["weights"])
            try:
                yield
            except Exception as error:
                # A plain Exception is a failed call to the workers. If one of them has died, the core soon follows.
                for _ in range(_DYING_S if type(error) is Exception else 0):
                    await asyncio.sleep(1)
                    self.check_alive()
                raise
            finally:
                if self._is_asleep:
                    await self._llm.wake_up(["kv_cache"])
                    self._is_asleep = False

    def _advance(self) -> None:
        self.progress += 1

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
        from vllm import TokensPrompt

        sampling = request.sampling
        parameters = sampling_params(sampling, request.seed, self._llm.model_config.get_vocab_size())
        if sampling.stop_strings and self._llm.output_processor.tokenizer is None:
            self._llm.output_processor.tokenizer = unpickle_tokenizer(self._pickled_tokenizer)
        prompt = TokensPrompt(prompt_token_ids=list(request.prompt.ids))
        copies = sampling.count // parameters.n
        partials = [PartialCompletion(request.prompt) for _ in range(parameters.n)]
        done: dict[int, Completion] = {}
        try:
            async for result in self._llm.generate(
                prompt, parameters, f"group-{next(self._ids)}", lora_request=adapter
            ):
                for output in result.outputs:
                    partial, flat = partials[output.index], output.logprobs
                    partial.ids.extend(output.token_ids)
                    partial.logprobs.extend(flat.logprobs[start] for start in flat.start_indices)  # the sampled token's
                    for candidates in output.sampling_mask.token_ids if output.sampling_mask else ():
                        partial.candidates.append(candidates)
                    self.progress += len(output.token_ids)
                    if output.finish_reason:
                        done[output.index] = self._completion(policy, sampling, output, partial)
                        self.ended += copies
        finally:
            self.ended += sampling.count - copies * len(done)
        return Group(request.id, tuple(done[index] for index in range(parameters.n)) * copies)

    def _completion(
        self, policy: PolicyVersion, sampling: Sampling, last: Any, partial: PartialCompletion
    ) -> Completion:
        """`last` is vLLM's last output for it."""
        if last.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended a completion early, with the reason {last.finish_reason!r}")
        tokens, sets = len(partial.ids), len(partial.candidates.counts)
        if len(partial.logprobs) != tokens:
            raise RuntimeError(f"vLLM gave {len(partial.logprobs)} log-probabilities for {tokens} tokens")
        if sampling.most_candidates and sets != tokens:
            raise RuntimeError(f"vLLM gave {sets} sets of candidates for {tokens} tokens")
        versions = [int(span.version) for span in last.weight_versions] if self._whole else [policy.version]
        has_stopped = last.finish_reason == "stop" or partial.ids[-1] in sampling.stop_ids
        return partial.ended(has_stopped, versions[0], versions[-1])


def _with_learners_base(spec: EngineSpec, folder: Path) -> EngineSpec:
    """Save the base as the learner loads it, and give that to vLLM as an ordinary model.

    vLLM has bitsandbytes only as a plugin, cannot update weights in MXFP4 or FP8, and ignores an adapter's embeddings.
    """
    quieten_libraries()
    load_base(spec.source, spec.config.dtype).save_pretrained(folder)
    copy_side_files(side_files(spec.source), folder)
    return dataclasses.replace(spec, source=dataclasses.replace(spec.source, base=str(folder), revision=None))
