"""All that a coordinator needs, on any node."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from actors.learning.worker import Checkpoints
from actors.placement import Placement
from actors.scoring.code import Code
from actors.scoring.config import RewardConfig, RewardPoolConfig
from actors.scoring.pool import RewardPool
from actors.scoring.states import States
from actors.supplies import Supplies
from actors.types import Policy, Sampling
from pipeline.config import TrlConfig
from pipeline.plan import Plan
from pipeline.prompts import Prompt
from pipeline.schedule import Cursor, Schedule


@dataclass(frozen=True)
class RewardKit:
    """What the reward pool is made from."""

    rewards: list[RewardConfig]
    pool: RewardPoolConfig
    search_path: list[str]
    supplies: Supplies
    code: Code

    def start_pool(self, workers: Placement, servers: Mapping[str, Any]) -> RewardPool:
        return RewardPool(self.rewards, self.search_path, workers, self.pool, servers, self.supplies, self.code)


@dataclass(frozen=True)
class Brief:
    plan: Plan
    trl: TrlConfig
    tokenizer: Any
    train: list[Prompt]
    held_out: list[Prompt]
    schedule: Schedule
    sampling: Sampling
    eval_sampling: Sampling
    kit: RewardKit

    # Where this attempt starts
    cursor: Cursor
    policy: Policy
    evaluate_first: bool
    reward_states: States
    checkpoints: Checkpoints
