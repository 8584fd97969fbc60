"""Judges that have no URL, and that the run serves itself."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from actors.generation.config import EngineSpec, GeneratorsConfig
from actors.generation.judge_server import JudgeServer
from actors.model.loading import ModelSource
from actors.runtime.placement import Placement
from pipeline.cluster.engines import decide_engine
from pipeline.cluster.hardware import Hardware
from pipeline.cluster.secrets import supplied
from pipeline.inputs.judges import JudgeModel

_LONGEST = 8192  # tokens by default: vLLM will not start without memory for one whole context


@dataclass(frozen=True)
class ServedJudge:
    model: JudgeModel
    engine: EngineSpec
    placement: Placement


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


async def serve(served: Sequence[ServedJudge], stack: ExitStack) -> dict[str, JudgeServer]:
    """By model. Those that share a GPU start in turn, because vLLM sizes its cache from the memory that is free."""
    servers = {}
    for judge in served:
        server = JudgeServer(judge.engine, judge.model.tokenizer, judge.model.stop_ids, judge.placement)
        servers[judge.model.name] = stack.enter_context(closing(server))
        stack.callback(asyncio.create_task(server.watch()).cancel)
        if 0 < judge.placement.gpus < 1:
            await server.started()
    return servers
