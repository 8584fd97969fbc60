"""Calling reward functions as TRL does. This needs no Ray: a reward worker is a thin actor around `Scorer`."""

import asyncio
import copy
import functools
import inspect
import math
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

from ray import cloudpickle

from actors.errors import TrainingError, summary
from actors.scoring.calls import REASON, Failure, RewardRequest, RewardResult, Score
from actors.scoring.config import RewardConfig
from actors.scoring.reward import Reward

_RAISED = (Exception, SystemExit, asyncio.CancelledError)
_VARIANTS_KEPT = 32


class Scorer:
    """Calls loaded rewards. An exception becomes a Failure, but a result of the wrong length or type is an error."""

    def __init__(self) -> None:
        self.rewards: list[Reward] = []
        self.servers: Mapping[str, Any] = {}  # the judges that the run serves, by model
        self._variant = functools.lru_cache(_VARIANTS_KEPT)(self._load_variant)
        self._changed_by: dict[int, str] = {}  # the run that first changed a reward's attributes
        self._loop = asyncio.Runner()  # reused, as async clients are tied to the loop that they first ran on

    def load(self, pickled_configs: bytes, search_path: Sequence[str], local_path: Callable[[str], str] = str) -> None:
        """Load the rewards. The configs come pickled because a callable may need `search_path` to be unpickled."""
        sys.path[:] = dict.fromkeys([*search_path, *sys.path])
        self._pickled_configs = pickled_configs
        self.load_configs(cloudpickle.loads(pickled_configs), local_path)

    def load_configs(self, configs: Sequence[RewardConfig], local_path: Callable[[str], str] = str) -> None:
        self._configs, self._local_path = configs, local_path
        self.rewards = [self._load_reward(config) for config in configs]

    def warm_up(self, index: int) -> None:
        self.rewards[index].watch()
        if warm_up := self.rewards[index].hook("warm_up"):
            warm_up()

    def has_changed(self, index: int, call: RewardRequest) -> bool:
        if self._reward(index, call).has_changed():
            self._changed_by.setdefault(index, call.run)
        return index in self._changed_by

    def seconds_needed(self, index: int, calls: Sequence[RewardRequest]) -> float:
        """The reward's own estimate of how long these calls may take."""
        return sum(
            self._reward(index, call).seconds_needed(call.row(number).columns)
            for call in calls
            for number in range(len(call.completions))
        )

    def score(self, index: int, call: RewardRequest) -> RewardResult | Failure:
        invocation = _Invocation(self._reward(index, call), call)
        try:
            returned = invocation.start()
            if inspect.isawaitable(returned):
                returned = self._loop.run(asyncio.wait_for(returned, timeout=None))  # `run` takes only coroutines
        except _RAISED as error:
            return invocation.failure(error)
        return invocation.result(returned)

    async def score_async(self, index: int, call: RewardRequest) -> RewardResult | Failure:
        """Call an async reward on the running loop, which other calls share."""
        invocation = _Invocation(self._reward(index, call), call)
        try:
            returned = await invocation.start()
        except _RAISED as error:
            return invocation.failure(error)
        return invocation.result(returned)

    def _reward(self, index: int, call: RewardRequest) -> Reward:
        """The reward for this call. It is a separate copy if its args differ, or if another run has changed it."""
        only_for = None if self._changed_by.get(index, call.run) == call.run else call.run
        if call.args is None and only_for is None:
            return self.rewards[index]
        return self._variant(index, cloudpickle.dumps(call.args), only_for)

    def _load_variant(self, index: int, pickled_args: bytes, only_for: str | None) -> Reward:
        config = (self._configs if only_for is None else cloudpickle.loads(self._pickled_configs))[index]
        args = cloudpickle.loads(pickled_args)
        if args is not None:
            config = config.model_copy(update={"args": args})
        try:
            reward = self._load_reward(config)
        except Exception as error:
            raise TrainingError(f"reward {config.name!r} refuses its args ({summary(error)}).") from None
        reward.watch()
        return reward

    def _load_reward(self, config: RewardConfig) -> Reward:
        reward = Reward(config.with_paths(self._local_path))
        if attach := reward.hook("serve_with"):
            attach(self.servers)
        return reward


class _Invocation:
    """One call of a reward function: builds its keywords, and collects what it logs and returns."""

    def __init__(self, reward: Reward, call: RewardRequest) -> None:
        self._reward, self._call, self._count = reward, call, len(call.completions)
        self._metrics: list[tuple[str, float]] = []
        self._counts: list[tuple[str, float]] = []
        self._extras: dict[str, list[Any]] = defaultdict(list)

    def start(self) -> Any:
        call, reward = self._call, self._reward
        own = [call.row(index) for index in range(self._count)]
        rows = [row.columns | {"prompts": call.prompt if row.prompt is None else row.prompt} for row in own]
        # Keywords that TRL does not have go only to a function that names them.
        ours = {
            "prompt_texts": call.prompt_text and [row.prompt_text or call.prompt_text for row in own],
            "finish_reasons": list(call.finish_reasons or [None] * self._count),
            "environment_rewards": [dict(episode.rewards) for episode in call.episodes],
            "log_count": lambda name, value: self._counts.append((name, value)),
        }
        offered: dict[str, Any] = {key: [copy.deepcopy(row[key]) for row in rows] for key in rows[0]}
        offered |= {key: value for key, value in ours.items() if value and key in reward.parameters} | {
            "completions": call.completions,
            "trainer_state": call.state,
            "log_metric": lambda name, value: self._metrics.append((str(name), float(value))),
            "log_extra": lambda column, values: self._extras[str(column)].extend(values),
        }
        if call.completion_ids is not None:
            offered["completion_ids"] = [list(ids) for ids in call.completion_ids]
        if environments := [episode.environment() for episode in call.episodes if episode.environment]:
            offered["environments"] = environments
        if reward.stateful:
            reward.restore(call.reward_state)
        return reward(offered)

    def failure(self, error: BaseException) -> RewardResult | Failure:
        if getattr(error, "stops_the_run", False):
            return self._with([Failure(str(error), stops_the_run=True)] * self._count)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Failure(f"{summary(error)} ({frame.filename}, line {frame.lineno})")

    def result(self, returned: Any) -> RewardResult:
        name = self._reward.name
        scores = _read_scores(name, returned, self._count)
        try:
            state = self._reward.state() if self._reward.stateful else None
        except Exception as error:
            raise TrainingError(f"reward {name!r} has a state that cannot be pickled ({summary(error)}).") from None
        result = self._with(scores, state)
        for value, extra in zip(_plain(returned), result.extras, strict=True):
            if reason := getattr(value, "reason", None):  # it travels on a judge's score, as a failure's cause does
                extra[REASON.format(name)] = str(reason)
        return result

    def _with(self, scores: list[Score], state: bytes | None = None) -> RewardResult:
        for column, values in self._extras.items():
            _expect(self._count, values, f"reward {self._reward.name!r} gave log_extra({column!r})")
        extras = [{column: str(values[i]) for column, values in self._extras.items()} for i in range(self._count)]
        return RewardResult(scores, self._metrics, extras, self._counts, state)


def _read_scores(name: str, returned: Any, count: int) -> list[Score]:
    values = _plain(returned)
    if not isinstance(values, list | tuple):
        raise TrainingError(
            f"reward {name!r} returned a {type(values).__name__}. Return a list with one number per completion."
        )
    _expect(count, values, f"reward {name!r} returned")
    scores: list[Score] = []
    for value in map(_plain, values):
        if value is not None and not isinstance(value, Real | Decimal):
            raise TrainingError(
                f"reward {name!r} returned {value!r:.80} as a score. Return numbers, or None to skip one."
            )
        scores.append(None if value is None else _read_number(value))
    return scores


def _read_number(value: Real | Decimal) -> float | Failure:
    try:
        score = float(value)
    except (OverflowError, ValueError) as error:
        return Failure(f"it returned a number that no float holds ({error})")
    if math.isfinite(score):
        return score
    return Failure(getattr(value, "cause", f"it returned {score}"), by_text=getattr(value, "by_text", False))


def _plain(value: Any) -> Any:
    """Convert an array, a tensor or one of their scalars to Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value


def _expect(count: int, values: Sequence[Any], who: str) -> None:
    if len(values) != count:
        raise TrainingError(f"{who} {len(values)} values for {count} completions. Give one for each completion.")
