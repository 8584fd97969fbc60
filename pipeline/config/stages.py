"""The `stages` section of the config. A stage inherits from the top level whatever it does not set."""

from typing import Any

from pydantic import Field, PositiveInt

from actors.config import Section
from actors.errors import suggest
from actors.scoring.config import RewardConfig, check_conditions, with_names
from pipeline.data.config import Sources

PER_STAGE = ("weight", "only_if", "clip")  # A stage may change these keys of a reward, which its workers never see.


class StageData(Section):
    train: Sources
    prompt_column: str | None = None


class StageConfig(Section):
    steps: PositiveInt | None = None
    rewards: list[RewardConfig] | None = Field(default=None, min_length=1)
    weights: dict[str, float] = Field(default_factory=dict)
    data: StageData | None = None

    def trains_on(self, inherited: list[RewardConfig]) -> list[RewardConfig]:
        """Return the rewards that this stage trains on, with this stage's weights."""
        rewards = self.rewards or [reward for reward in inherited if not reward.eval_only]
        return [r.model_copy(update={"weight": self.weights.get(str(r.name), r.weight)}) for r in rewards]


def resolve_stages(stages: list[StageConfig], inherited: list[RewardConfig], iterations: int) -> list[StageConfig]:
    """Validate the stages, and name their rewards so that a name means one function and args throughout the run."""
    known = {str(reward.name): reward for reward in inherited}
    result = []
    for index, stage in enumerate(stages):
        try:
            if index < len(stages) - 1:
                if stage.steps is None:
                    raise ValueError("only the last stage can go without steps. Add them")
                if stage.steps % iterations:
                    fix = "Make them a multiple of trl.num_iterations"
                    raise ValueError(f"its {stage.steps} steps end inside a batch. {fix}")
            result.append(_resolve_stage(stage, inherited, known))
        except ValueError as error:
            raise ValueError(f"in stages.{index}, {error}") from None
    return result


def _resolve_stage(stage: StageConfig, inherited: list[RewardConfig], known: dict[str, RewardConfig]) -> StageConfig:
    given = [_look_up_reward(entry, inherited) for entry in stage.rewards or ()]
    stage = stage.model_copy(update={"rewards": with_names(given) or None})
    rewards = stage.trains_on(inherited)
    own_names = [str(reward.name) for reward in rewards]
    for name in stage.weights:
        if name not in own_names:
            advice = suggest(name, own_names).rstrip(".")
            raise ValueError(f"weights names {name!r}, which it does not train on. {advice}")
    check_conditions(rewards)
    for reward in rewards:
        if reward.eval_only:
            raise ValueError(f"{reward.name!r} is eval_only, and evaluation uses the top-level rewards. Keep it there")
        if reward.only_if and reward.weight < 0 and (reward.clip or (None, None))[1] is None:
            raise ValueError(f"{reward.name!r} has only_if and a negative weight. Give its highest score in clip")
    if not any(reward.weight for reward in rewards):
        raise ValueError("every weight is 0, so nothing could be learned. Give one a weight")
    if not stage.rewards:
        return stage

    names: dict[str | None, str] = {}
    for entry, reward in zip(given, stage.rewards, strict=True):
        taken = {*own_names, *names.values()} - {reward.name}
        names[reward.name] = _name_in_run(reward, known, taken, may_number=not entry.name)
        known.setdefault(names[reward.name], reward)
    renamed = [r.model_copy(update={"name": names[r.name], "only_if": names.get(r.only_if)}) for r in stage.rewards]
    return stage.model_copy(update={"rewards": renamed, "weights": {names[n]: w for n, w in stage.weights.items()}})


def _look_up_reward(entry: RewardConfig, inherited: list[RewardConfig]) -> RewardConfig:
    """Replace an entry that only names a top-level reward with that reward."""
    changes = {key: getattr(entry, key) for key in entry.model_fields_set - {"fn"}}
    named = [reward for reward in inherited if isinstance(entry.fn, str) and reward.name == entry.fn]
    return named[0].model_copy(update=changes) if named and changes.keys() <= set(PER_STAGE) else entry


def _name_in_run(reward: RewardConfig, known: dict[str, RewardConfig], taken: set[str], may_number: bool) -> str:
    """Return the reward's name, with a number added if a different reward already has that name."""
    name, number = str(reward.name), 1
    while name in taken or (name in known and _definition(known[name]) != _definition(reward)):
        if not may_number:
            raise ValueError(f"{name!r} is the name of a reward with another fn or other options. Rename this one")
        number += 1
        name = f"{reward.name}_{number}"
    return name


def _definition(reward: RewardConfig) -> dict[str, Any]:
    return {key: value for key, value in reward if key not in ("name", *PER_STAGE)}
