"""Replacing the whole weights of a vLLM engine, under the requests that it is running."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from actors.types import PolicyVersion
from actors.weights.transfer import Rendezvous

BACKEND = "layers"  # the name under which vllm_worker.py registers its transfer engine


class WholeWeights:
    """vLLM pauses for an update, and labels every token with the version that sampled it.

    The pause drops the prefix cache and the running requests' keys and values, which vLLM then computes again. So each
    later token is sampled from exactly the new weights, and not from a mixture that the learner cannot reproduce.
    """

    def __init__(self, llm: Any, base_is_exact: bool, on_progress: Callable[[], None]) -> None:
        """`base_is_exact` says that the engine has loaded the very numbers that a learner starts from."""
        self._llm = llm
        self._base_is_exact = base_is_exact
        self._on_progress = on_progress
        self._has_base = True
        self._policy: PolicyVersion | None = None

    def serves(self, policy: PolicyVersion, or_later: bool) -> bool:
        return policy == self._policy or (or_later and self._is_past(policy))

    async def load_files(self, policy: PolicyVersion, folder: Path | None) -> None:
        """With no folder, serve the model that the engine started with."""
        if self._is_past(policy):  # a slow copy was overtaken
            return
        await self._pause()
        if folder or not self._has_base:
            self._has_base = False
            await self._llm.collective_rpc("load_folder", args=(folder and str(folder),))
            await self._llm.collective_rpc("repack")
            self._has_base = folder is None
        await self._resume(policy)

    async def receive_stream(
        self, policy: PolicyVersion, layers: int, new_group: Rendezvous | None, first_rank: int
    ) -> str | None:
        """Returns what went wrong, if anything. The engine then stays paused until another update succeeds."""
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest

        await self._pause()
        if new_group:
            joining = WeightTransferInitRequest({"at": asdict(new_group), "first_rank": first_rank})
            await self._llm.init_weight_transfer_engine(joining)
        is_comparable = policy.version == 0 and self._has_base and self._base_is_exact
        from_files = await self._llm.collective_rpc("parameter_checksums") if is_comparable else None
        self._has_base = False
        await self._llm.start_weight_update()
        for _ in range(layers):
            await self._llm.update_weights(WeightTransferUpdateRequest())
            self._on_progress()
        await self._llm.finish_weight_update()
        if problems := [problem for problem in await self._llm.collective_rpc("stream_problem") if problem]:
            return problems[0]
        await self._llm.collective_rpc("repack")
        if is_comparable and await self._llm.collective_rpc("parameter_checksums") != from_files:
            return "the starting model came out differently than from its own files"
        await self._resume(policy)
        return None

    def _is_past(self, policy: PolicyVersion) -> bool:
        own = self._policy
        return own is not None and own.version > policy.version and replace(own, version=policy.version) == policy

    async def _pause(self) -> None:
        await self._llm.pause_generation(mode="keep", clear_cache=True)

    async def _resume(self, policy: PolicyVersion) -> None:
        await self._llm.update_weight_version(str(policy.version))
        self._policy = policy
        await self._llm.resume_generation()
