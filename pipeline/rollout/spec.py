"""All that a coordinator needs, on any node."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from actors.learning.worker import Checkpoints
from actors.runtime.storage import StoragePath
from actors.scoring.states import States
from actors.types import PolicyVersion, Sampling
from pipeline.cluster.plan import Plan
from pipeline.cluster.shipping import RewardPoolSpec
from pipeline.config.schema import HealthConfig, TrlConfig
from pipeline.inputs.prompt_sets import Prompts
from pipeline.inputs.schedule import Schedule, TrainingPosition
from pipeline.inputs.stages import Stage, only_in_stages

if TYPE_CHECKING:  # a coordinator reads a brief, and need not import TRL for that
    from pipeline.inputs.prepare import PreparedRun
    from pipeline.run_folder.resume import ResumePoint


@dataclass(frozen=True)
class RunSpec:
    plan: Plan
    trl: TrlConfig
    tokenizer: Any
    train: Prompts
    held_out: Prompts
    schedule: Schedule
    sampling: Sampling
    eval_sampling: Sampling
    reward_spec: RewardPoolSpec
    stages: list[Stage]  # empty without `stages`
    not_evaluated: set[str | None]  # rewards
    completions_per_step: int
    resample: int
    health: HealthConfig

    # Where this attempt starts
    cursor: TrainingPosition
    policy: PolicyVersion
    evaluate_first: bool
    reward_states: States
    checkpoints: Checkpoints

    takes_orders: bool = False  # it waits for them after each batch and each evaluation
    measures_kl: bool = False  # before each evaluation, even where `beta` is 0

    @classmethod
    def of(
        cls,
        prepared: "PreparedRun",
        plan: Plan,
        reward_spec: RewardPoolSpec,
        start: "ResumePoint",
        checkpoints: StoragePath,
    ) -> "RunSpec":
        return cls(
            plan=plan,
            trl=prepared.config.trl,
            tokenizer=prepared.model.tokenizer,
            train=prepared.train,
            held_out=prepared.held_out,
            schedule=prepared.schedule,
            sampling=prepared.sampling,
            eval_sampling=prepared.eval_sampling,
            reward_spec=reward_spec,
            stages=prepared.stages,
            not_evaluated=only_in_stages(prepared.config),
            completions_per_step=prepared.config.completions_per_step,
            resample=prepared.config.rollout.resample,
            health=prepared.config.health,
            cursor=start.cursor,
            policy=start.policy,
            evaluate_first=start.evaluate,
            reward_states=start.reward_states,
            checkpoints=Checkpoints(checkpoints, start.checkpoint),
        )
