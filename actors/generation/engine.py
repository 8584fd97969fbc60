"""The contract that both engines keep."""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

from actors.generation.config import EngineSpec
from actors.runtime.garbage import rare_gc
from actors.types import Group, PolicyVersion, Request
from actors.weights.files import LoadsFiles


class Engine(LoadsFiles, Protocol):
    """Samples from the policies that it has been given. Each weight transport adds a base that says how."""

    progress: int  # rises as the engine works, which tells a slow engine from one that hangs

    def generate(self, policy: PolicyVersion, requests: Sequence[Request]) -> AsyncIterator[Group]:
        """Yield each group as its last completion ends. Raises KeyError if the policy is not being served."""

    async def release(self, policy: PolicyVersion) -> None:
        """Forget a policy whose requests have ended."""

    def close(self) -> None: ...


def build_engine(spec: EngineSpec) -> Engine:
    """Imports only the engine that was chosen, because each takes seconds."""
    engine: Callable[[EngineSpec], Engine]
    with rare_gc():
        if spec.config.engine == "vllm":
            from actors.generation.vllm_engine import VllmEngine as engine
        else:
            from actors.generation.transformers_engine import TransformersEngine as engine
    return engine(spec)
