"""All that one attempt at a run is given."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from actors.runtime.storage import StoragePath
from pipeline.cluster.plan import Plan
from pipeline.cluster.shipping import RewardPoolSpec
from pipeline.config.schema import TrlConfig
from pipeline.inputs.schedule import Schedule

if TYPE_CHECKING:  # these import TRL, which the coordinator does not need
    from pipeline.inputs.prepare import PreparedRun
    from pipeline.run_folder.resume import ResumePoint


@dataclass(frozen=True)
class RunSpec:
    prepared: "PreparedRun"  # what to train
    plan: Plan  # on which hardware
    reward_spec: RewardPoolSpec
    start: "ResumePoint"
    checkpoint_folder: StoragePath
    measures_kl: bool = False  # before each evaluation, even where `beta` is 0, so that a sweep can compare trials

    @property
    def schedule(self) -> Schedule:
        return self.prepared.schedule

    @property
    def trl(self) -> TrlConfig:
        return self.prepared.config.trl
