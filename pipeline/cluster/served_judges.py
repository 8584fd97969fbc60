"""Judges that have no URL, and that the run serves itself."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from actors.errors import InputError
from actors.generation.config import EngineSpec, GeneratorsConfig
from actors.generation.judge_server import ChatServer
from actors.model.loading import ModelSource
from actors.runtime.placement import Placement
from actors.scoring.built_ins import judges
from actors.scoring.config import RewardConfig
from pipeline.cluster.engines import decide_engine
from pipeline.cluster.hardware import Hardware
from pipeline.cluster.secrets import supplied

_LONGEST = 8192  # tokens by default: vLLM will not start without memory for one whole context


@dataclass(frozen=True)
class JudgeModel:
    name: str
    tokenizer: Any
    context_length: int | None
    stop_ids: tuple[int, ...]


@dataclass(frozen=True)
class ServedJudge:
    model: JudgeModel
    engine: EngineSpec
    placement: Placement


def inspect_judges(rewards: Sequence[RewardConfig]) -> list[JudgeModel]:
    names = [endpoint.model for judge in judges(rewards) for endpoint in judge.endpoints if not endpoint.base_url]
    return [_inspect(name) for name in dict.fromkeys(names)]


def plan_judges(
    models: Sequence[JudgeModel], section: GeneratorsConfig, hardware: Hardware, placement: Placement, memory: float
) -> list[ServedJudge]:
    served = []
    for model in models:
        longest = section.max_model_len or min(model.context_length or _LONGEST, _LONGEST)
        config = decide_engine(section, "judge_generators", hardware, memory, longest)
        engine = EngineSpec(
            supplied(ModelSource(model.name)), config.model_copy(update={"max_model_len": longest}), None
        )
        served.append(ServedJudge(model, engine, placement))
    return served


async def serve(served: Sequence[ServedJudge], stack: ExitStack) -> dict[str, ChatServer]:
    """By model. Those that share a GPU start in turn, because vLLM sizes its cache from the memory that is free."""
    servers = {}
    for judge in served:
        server = ChatServer(judge.engine, judge.model.tokenizer, judge.model.stop_ids, judge.placement)
        servers[judge.model.name] = stack.enter_context(closing(server))
        stack.callback(asyncio.create_task(server.watch()).cancel)
        if 0 < judge.placement.gpus < 1:
            await server.started()
    return servers


def _inspect(name: str) -> JudgeModel:
    from pipeline.inputs.model import inspect_source

    try:
        model = inspect_source(ModelSource(name))
    except InputError as error:
        raise InputError(f"the judge {name} has no base_url, so the run would serve it: {error}") from None
    if not model.tokenizer.chat_template:
        raise InputError(f"the judge {name} has no chat template. Use an instruct model.")
    return JudgeModel(name, model.tokenizer, model.context_length, model.stop_ids(chat=True))
