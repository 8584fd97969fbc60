"""What each stage of a run trains on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from actors.scoring.config import RewardConfig
from pipeline.config.schema import Config
from pipeline.config.stages import PER_STAGE
from pipeline.inputs.prompt_sets import Prompts

StagePrompts = Mapping[int, Prompts]  # by the stage's index, for stages with data of their own


@dataclass(frozen=True)
class Stage:
    train: Prompts
    uses: dict[str | None, dict[str, Any]]  # the rewards by name, each with its weight, condition and bounds here

    def rewards(self, of_the_run: Sequence[RewardConfig]) -> list[RewardConfig]:
        by_name = {reward.name: reward for reward in of_the_run}
        return [by_name[name].model_copy(update=keys) for name, keys in self.uses.items()]


def stages_of(config: Config, train: Prompts, data: StagePrompts) -> list[Stage]:
    """Empty for a config without `stages`."""
    return [
        Stage(
            data.get(index, train),
            {r.name: {key: getattr(r, key) for key in PER_STAGE} for r in stage.trains_on(config.rewards)},
        )
        for index, stage in enumerate(config.stages)
    ]


def only_in_stages(config: Config) -> set[str | None]:
    """The rewards that evaluation leaves out, so that it measures the same thing throughout."""
    return {reward.name for reward in config.all_rewards} - {reward.name for reward in config.rewards}
