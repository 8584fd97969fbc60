"""Sampling and scoring the held-out prompts with given weights, on a run's actors but without a learner."""

import asyncio
import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from peft import PeftConfig

from actors.errors import InputError
from actors.generation.config import EngineSpec
from actors.generation.router import GeneratorRouter
from actors.learning.config import LearnersConfig
from actors.scoring.built_ins import for_this_run
from actors.scoring.checks import check_rewards
from actors.scoring.config import RewardConfig
from actors.scoring.states import States
from actors.types import PolicyVersion
from actors.weights.files import FileTransfer, put_shards
from pipeline.cluster.actors import Actors
from pipeline.cluster.connect import ray_cluster
from pipeline.cluster.gathering import Gathering
from pipeline.cluster.plan import make_plan
from pipeline.cluster.shipping import pack, sent_from_here, with_driver_files
from pipeline.config.schema import Config
from pipeline.driver.supervisor import supervise
from pipeline.events import DriverChannel
from pipeline.inputs.judges import inspect_judges
from pipeline.inputs.model import inspect_model
from pipeline.inputs.model_source import Identity, validate_same_weights
from pipeline.inputs.prepare import PreparedRun, assemble
from pipeline.inputs.prompt_sets import held_out_prompts
from pipeline.inputs.schedule import TrainingPosition
from pipeline.report import cost
from pipeline.rollout.batch import ScoredBatch
from pipeline.rollout.rollouts import Rollouts
from pipeline.rollout.spec import RunSpec
from pipeline.run_folder.resume import ResumePoint

log = logging.getLogger("grpo")

_ACCOUNT = "eval/"  # so that a judge's budget, which the run may have used up, starts anew


@dataclass(frozen=True)
class _Candidate:
    """Weights to evaluate."""

    whole: Path | None  # in place of the run's base model
    adapter: Path | None = None
    rank: int = 0


def evaluate(
    config: Config, weights: Sequence[Path | None], cursor: TrainingPosition | None = None
) -> list[ScoredBatch]:
    """A batch for each folder of an adapter or a whole model, all with the same seeds. None is `config.model`.

    Sampling follows `trl.num_generations_eval`. The rewards see `cursor` as the run's progress.
    """
    prepared = prepare_evaluation(config, {})
    with evaluating([(prepared, folder) for folder in weights], cursor) as batches:
        return batches


@contextmanager
def evaluating(
    models: Sequence[tuple[PreparedRun, Path | None]],
    cursor: TrainingPosition | None = None,
    reward_states: States | None = None,
) -> Iterator[list[ScoredBatch]]:
    """As `evaluate`, but while Ray is still up. The models that have the same prepared run share their actors."""
    runs = {id(prepared): prepared for prepared, _ in models}
    candidates = [(id(prepared), _candidate(folder, prepared)) for prepared, folder in models]
    packed = {key: pack(prepared.config, _rewards(prepared)) for key, prepared in runs.items()}
    policy = PolicyVersion(uuid.uuid4().hex[:12], 1, 0)
    start = ResumePoint(cursor or TrainingPosition(), None, policy, "", reward_states=reward_states or {})
    batches: dict[int, dict[_Candidate, ScoredBatch]] = {}

    async def attempt(spec: RunSpec, driver: DriverChannel) -> None:
        own = [candidate for key, candidate in candidates if key == id(spec.prepared)]
        batches[id(spec.prepared)] = await _evaluate(spec, own, driver)

    with ray_cluster() as hardware:
        plans = {key: make_plan(prepared, hardware, trains=False) for key, prepared in runs.items()}
        for key, prepared in runs.items():
            kind = "training" if prepared.held_out.is_trained_on else "held-out"
            log.info("Evaluating on %d %s prompts.", len(prepared.held_out), kind)
            with sent_from_here(packed[key]) as reward_spec:
                # As in a run, this thread stays free to call the rewards that live in a script's process.
                supervise(attempt, RunSpec(prepared, plans[key], reward_spec, start, prepared.config.output_dir))
        cost.log_costs(cost.in_metrics(batch.metrics() for each in batches.values() for batch in each.values()))
        yield [batches[key][candidate] for key, candidate in candidates]


def prepare_evaluation(config: Config, recorded: Identity) -> PreparedRun:
    """A run whose held-out prompts also stand in for its training prompts, so that those are not tokenised.

    `recorded` is the model that the run started from.
    """
    model = inspect_model(config, recorded)
    validate_same_weights(recorded, model.identity, model.source, "Put it back, or say where it is with model=FOLDER.")
    held_out = held_out_prompts(config, model.tokenizer, model.context_length, model.toolset)
    in_turns = config.rollout.model_copy(update={"max_staleness": 0})
    config = config.model_copy(update={"learners": LearnersConfig(), "rollout": in_turns, "stages": []})
    prepared = assemble(config, model, held_out, held_out, config.output_dir)
    check_rewards(prepared.rewards, config.search_path, [held_out.reward_rows()], held_out.has_environment)
    return replace(prepared, judges=inspect_judges(prepared.rewards))


def _rewards(prepared: PreparedRun) -> list[RewardConfig]:
    config = prepared.config
    return for_this_run(config.rewards, config.output_dir, prepared.model.tokenizer.name_or_path, _ACCOUNT)


def _candidate(folder: Path | None, prepared: PreparedRun) -> _Candidate:
    if folder is None and (name := prepared.model.source.adapter):
        from huggingface_hub import snapshot_download

        if not Path(name).is_dir():
            name = snapshot_download(name, revision=prepared.model.source.adapter_revision, allow_patterns="adapter_*")
        folder = Path(name)
    if folder is None:
        return _Candidate(None)
    if (folder / "adapter_config.json").is_file():
        rank = replace(prepared.model, adapter=PeftConfig.from_pretrained(str(folder))).lora_rank
        return _Candidate(None, folder, rank or 0)
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} holds neither an adapter nor a model. Give the folder that save_pretrained wrote.")
    return _Candidate(folder.resolve())


async def _evaluate(
    spec: RunSpec, candidates: list[_Candidate], driver: DriverChannel
) -> dict[_Candidate, ScoredBatch]:
    plan, cursor = spec.plan, spec.start.cursor
    batches: dict[_Candidate, ScoredBatch] = {}
    gathering = Gathering(spec.prepared.config.coordinator.resources_timeout_s)
    with closing(Actors(plan.hardware, gathering)) as scoring:
        pool = await scoring.start_reward_pool(
            spec.reward_spec, plan.reward_workers, plan.judges, driver.call_script_reward
        )
        environments = scoring.start_environments(
            spec.prepared.config, spec.reward_spec, plan.environment_workers, driver.call_script_tool
        )
        # Adapters share one base model. A whole model gets generators of its own.
        for whole in dict.fromkeys(candidate.whole for candidate in candidates):
            sharing = [candidate for candidate in dict.fromkeys(candidates) if candidate.whole == whole]
            with closing(Actors(plan.hardware, gathering)) as sampling:
                generators = sampling.start_generators(_engine(plan.engine, sharing), plan.generators)
                await sampling.started(scoring.started())
                async with asyncio.TaskGroup() as tasks:
                    router = GeneratorRouter(generators, tasks)
                    rollouts = Rollouts(spec, router, pool, environments, tasks)
                    for candidate in sharing:
                        policy = replace(spec.start.policy, version=cursor.version + len(batches))
                        files = candidate.adapter.glob("adapter_*") if candidate.adapter else ()
                        router.switch_to(FileTransfer(policy, put_shards(files)))
                        batches[candidate] = await rollouts.evaluation(cursor, spec.start.reward_states)
    return batches


def _engine(planned: EngineSpec, candidates: list[_Candidate]) -> EngineSpec:
    source, whole = planned.source, candidates[0].whole
    if whole:
        source = with_driver_files(replace(source, base=str(whole), adapter=None, revision=None, quantization=None))
    return replace(planned, source=source, lora_rank=max(candidate.rank for candidate in candidates) or None)
