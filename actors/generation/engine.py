"""The contract that both engines keep."""

from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Protocol

from actors.generation.config import EngineSpec
from actors.types import Group, PolicyVersion, Request, Sampling


class Engine(Protocol):
    progress: int  # rises as it works

    async def load(self, policy: PolicyVersion, folder: Path | None) -> None:
        """Serve the weights in `folder`, which stays in place until they are released.

        An adapter is served beside earlier ones. Whole weights replace the earlier policy, whose requests must
        have ended. None is for an engine without adapters that only ever serves the model as it is.
        """

    def generate(self, policy: PolicyVersion, requests: Sequence[Request], sampling: Sampling) -> AsyncIterator[Group]:
        """Yield each group as its last completion ends. Raises KeyError if the policy is not being served."""

    async def release(self, policy: PolicyVersion) -> None:
        """Forget a policy whose requests have ended."""

    def close(self) -> None: ...


def build_engine(spec: EngineSpec) -> Engine:
    if spec.config.engine == "vllm":
        from actors.generation.vllm_engine import VllmEngine

        return VllmEngine(spec)
    from actors.generation.transformers_engine import TransformersEngine

    return TransformersEngine(spec)
