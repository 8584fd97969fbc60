"""The engine for machines without vLLM."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from actors.generation.config import EngineSpec
from actors.generation.decoding import decode
from actors.model import load_base, quieten_libraries
from actors.onednn import use_onednn
from actors.types import Group, Policy, Request, Sampling

T = TypeVar("T")


class TransformersEngine:
    """Decodes one call's requests as one batch, and calls one after another, so results do not depend on timing."""

    def __init__(self, spec: EngineSpec) -> None:
        quieten_libraries()
        self._spec = spec
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._folders: dict[Policy, Path] = {}
        self._active: Policy | None = None
        self._turn = asyncio.Lock()
        # One thread does all the computing, which leaves the event loop free to receive weights.
        self._thread = ThreadPoolExecutor(1)
        self._model = None if spec.lora_rank is None else self._ready(load_base(spec.source, spec.config.dtype))

    async def load(self, policy: Policy, folder: Path) -> None:
        if self._spec.lora_rank is None:
            self._folders.clear()
        self._folders[policy] = folder

    async def generate(self, policy: Policy, requests: Sequence[Request], sampling: Sampling) -> AsyncIterator[Group]:
        folder = self._folders[policy]
        async with self._turn:
            if policy != self._active:
                self._active = None
                await self._compute(lambda: self._activate(folder))
                self._active = policy
            groups = decode(self._model, requests, sampling)
            while finished := await self._compute(lambda: next(groups, None)):
                request, completions = finished
                yield Group(request.position, request.prompt_ids, tuple(completions), policy)

    async def release(self, policy: Policy) -> None:
        self._folders.pop(policy, None)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _compute(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    def _activate(self, folder: Path) -> None:
        if self._spec.lora_rank is None:
            self._model = None  # free the old weights first
            source = replace(self._spec.source, base=str(folder), revision=None)
            self._model = self._ready(load_base(source, self._spec.config.dtype))
        else:
            self._model = self._ready(_with_adapter(self._model, folder))

    def _ready(self, model: Any) -> Any:
        use_onednn(model)
        return model.to(self._device).eval().requires_grad_(False)


def _with_adapter(model: Any, folder: Path) -> Any:
    """The model with this adapter in place of any other. It is not merged: merging rounds small updates away."""
    from peft import PeftModel

    base = model.unload() if isinstance(model, PeftModel) else model
    vars(base).pop("peft_config", None)
    return PeftModel.from_pretrained(base, str(folder))
