"""The engine for machines without vLLM."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from peft.tuners import lora

from actors.generation.config import EngineSpec
from actors.generation.decoding import decode
from actors.kernels.cpu_linear import linear, packed, use_onednn
from actors.model.loading import dtype_of, load_adapter, load_base, load_config, quieten_libraries
from actors.model.tokenizer import unpickle_tokenizer
from actors.types import Group, PolicyVersion, Request

T = TypeVar("T")


class TransformersEngine:
    """Decodes each call's requests as one batch, and one call at a time, so results do not depend on timing."""

    def __init__(self, spec: EngineSpec) -> None:
        quieten_libraries()
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and so for each token
        self._spec = spec
        self._dtype = dtype_of(load_config(spec.source), spec.config.dtype)  # a policy's own config says float32
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._folders: dict[PolicyVersion, Path | None] = {}
        self._active: PolicyVersion | None = None
        self._decoding = asyncio.Lock()
        # One thread does all the computing, which leaves the event loop free to receive weights. It also loads the
        # model: once a second thread has used OpenMP, OpenMP's workers sleep between operations, at half the speed.
        self._thread = ThreadPoolExecutor(1)
        self._adapters = self._thread.submit(lambda: Adapters(self._load())).result() if spec.lora_rank else None
        self._model: Any = None
        self.progress = 0

    async def load_files(self, policy: PolicyVersion, folder: Path | None) -> None:
        """The weights are read only when a request needs them, because one policy is active at a time."""
        if not self._adapters:
            self._folders.clear()
        self._folders[policy] = folder

    async def serve_base(self, policy: PolicyVersion) -> None:
        await self.load_files(policy, None)

    async def generate(self, policy: PolicyVersion, requests: Sequence[Request]) -> AsyncIterator[Group]:
        folder = self._folders[policy]
        async with self._decoding:
            if policy != self._active:
                self._active = None  # in case loading fails
                await self._compute(lambda: self._activate(folder))
                self._active = policy
            tokenizer = self._tokenizer if any(request.sampling.stop_strings for request in requests) else None
            groups = decode(self._model, requests, policy.version, self._advance, tokenizer)
            while group := await self._compute(lambda: next(groups, None)):
                yield group

    async def release(self, policy: PolicyVersion) -> None:
        self._folders.pop(policy, None)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _tokenizer(self) -> Any:
        return unpickle_tokenizer(self._spec.tokenizer)

    def _advance(self) -> None:
        self.progress += 1

    async def _compute(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    def _activate(self, folder: Path | None) -> None:
        self._model = None  # free the old weights first
        if self._adapters:
            model = self._adapters.apply(folder)
        else:
            model = self._load(folder)
            use_onednn(model)
        self._model = model.eval().requires_grad_(False)

    def _load(self, folder: Path | None = None) -> Any:
        source = replace(self._spec.source, base=str(folder), revision=None) if folder else self._spec.source
        return load_base(source, self._dtype, packed=True).to(self._device)


class Adapters:
    """Puts one adapter at a time on a base, whose weights never change: subtracting would not restore their bits."""

    def __init__(self, base: Any) -> None:
        self._model = base
        self._config: bytes | None = None  # of the current adapter
        self._merged: list[torch.nn.Module] = []

    def apply(self, folder: Path | None) -> Any:
        """The model with the adapter in `folder`, or the base model if there is none."""
        while self._merged:
            del self._merged.pop().forward
        before, self._config = self._config, None
        config = (folder / "adapter_config.json").read_bytes() if folder else None
        if config and config == before:
            set_peft_model_state_dict(self._model, load_peft_weights(str(folder), device="cpu"))
        else:
            base = self._model.unload() if isinstance(self._model, PeftModel) else self._model
            vars(base).pop("peft_config", None)
            self._model = load_adapter(base, str(folder)) if folder else base
        self._config = config
        self._merge_within(self._model)
        return self._model

    @torch.no_grad()
    def _merge_within(self, parent: torch.nn.Module) -> None:
        """Each linear layer gets a copy of its weights with the adapter added, in the form that decodes fastest."""
        for module in parent.children():
            layer = module.base_layer if type(module) is lora.Linear else module
            # In half precision or 4 bits, adding would round small updates away.
            if type(layer) is torch.nn.Linear and layer.weight.dtype == torch.float32 and layer.weight.is_cpu:
                weight, bias = (layer.weight, layer.bias) if layer is module else _merged(module)
                module.forward = partial(linear, weight=packed(weight), bias=bias)
                self._merged.append(module)
            elif not isinstance(module, lora.LoraLayer):
                self._merge_within(module)


def _merged(module: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """peft merges in place, so it is given copies."""
    layer = module.base_layer
    originals = layer.weight, layer.bias
    layer.weight, layer.bias = (None if each is None else torch.nn.Parameter(each.clone()) for each in originals)
    try:
        module.merge()
        return layer.weight, layer.bias
    finally:
        layer.weight, layer.bias = originals
        module.merged_adapters.clear()
