"""A batch as it was drawn: in one round, or with more for the groups that teach nothing."""

from collections.abc import Mapping, Sequence

from actors.scoring.config import RewardConfig
from actors.scoring.states import States
from actors.types import Metrics
from pipeline.config.schema import TrlConfig
from pipeline.rollout.batch import ScoredBatch, ScoredGroup

_COUNTS = ("judges/", "reward_failures/")


def is_flat(group: ScoredGroup, rewards: Sequence[RewardConfig], trl: TrlConfig) -> bool:
    """A group that a reward in training failed on is not flat, so that resampling hides no failing reward."""
    alone = ScoredBatch([group], rewards, trl)
    return not alone.has_failures and not any(sample.advantage for sample in alone.samples())


class DrawnBatch(ScoredBatch):
    """Trains on the first round, with each flat group replaced by a later one at its position that is not flat."""

    def __init__(
        self,
        rounds: Sequence[Sequence[ScoredGroup]],
        rewards: Sequence[RewardConfig],
        trl: TrlConfig,
        reward_states: States,
        seconds: Mapping[str, float],
    ) -> None:
        """A run that resamples gives more than one round, even if they are empty."""
        first, extra = rounds[0], [scored for later in rounds[1:] for scored in later]
        better = {scored.group.position: scored for scored in extra if not is_flat(scored, rewards, trl)}
        super().__init__([better.get(scored.group.position, scored) for scored in first], rewards, trl, reward_states)
        self.seconds = seconds
        self.tokens = sum(len(each.ids) for scored in (*first, *extra) for each in scored.group.completions)
        self.generator_seconds = sum(scored.group.busy_s for scored in (*first, *extra))  # over all generators
        self._resampling: Metrics = {}
        self._first_and_all = [ScoredBatch(groups, rewards, trl) for groups in (first, [*first, *extra]) if extra]
        if len(rounds) > 1:
            self._resampling = {
                "resample/groups": len(extra),
                "resample/replaced": len(better),
                "resample/frac_zero_std": super().metrics()["frac_reward_zero_std"],
            }

    def metrics(self) -> Metrics:
        """Means are the first round's, which no filter has touched. Counts cover every round."""
        if not self._first_and_all:
            return super().metrics() | self._resampling
        first, everything = (batch.metrics() for batch in self._first_and_all)
        return first | {key: n for key, n in everything.items() if key.startswith(_COUNTS)} | self._resampling
