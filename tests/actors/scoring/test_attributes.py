import collections
import functools
import itertools
import logging
import threading
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from ray import cloudpickle

from actors.scoring.calls import RewardRequest
from actors.scoring.config import RewardConfig
from actors.scoring.reward import Reward
from actors.scoring.scorer import Scorer


@dataclass(slots=True)
class Tally:
    calls: int = 0


class Holds:
    def __init__(self, act):
        self.act, self.lock, self.log = act, threading.Lock(), logging.getLogger("a library's object")
        self.seen, self.mean, self.table = set(), 0.5, {"deep": [collections.Counter(a=1)]}
        self.tally, self.array, self.count, self.itself = Tally(), np.zeros(3), itertools.count(), self

    def __call__(self, completions):
        with self.lock:
            self.act(self)


def changes(fn, **keys):
    reward = Reward(RewardConfig(fn=fn, **keys))
    reward.watch()
    reward({"completions": ["a"]})
    return reward.has_changed()


@pytest.mark.parametrize(
    "act",
    [
        lambda self: self.seen.add("a"),
        lambda self: setattr(self, "mean", 0.6),
        lambda self: setattr(self, "new", None),
        lambda self: self.table["deep"][0].update("a"),
        lambda self: setattr(self.tally, "calls", 1),
        lambda self: self.array.fill(1),
        lambda self: next(self.count),
    ],
)
def test_a_change_is_noticed_however_deep_unless_stateful_is_set(act):
    assert changes(Holds, args={"act": act})
    assert changes(functools.partial(Holds(act).__call__))
    assert not changes(Holds(act), stateful=False)


@pytest.mark.parametrize(
    "act",
    [
        lambda self: self.seen.discard("a"),
        lambda self: setattr(self, "mean", float("0.5")),
        lambda self: setattr(self, "seen", set()),
        lambda self: self.log.setLevel(self.log.level + 1),
    ],
)
def test_equal_values_and_the_insides_of_a_librarys_object_are_no_change(act):
    assert not changes(Holds(act))


def test_what_a_class_a_closure_or_an_argument_holds_counts_too():
    class Base:
        seen: ClassVar = []

    class Inherits(Base):
        def __call__(self, completions):
            self.seen.extend(completions)

    enclosed = []
    assert changes(Inherits)
    assert changes(lambda completions: enclosed.extend(completions))
    assert changes(lambda completions, seen: seen.extend(completions), args={"seen": []})
    assert not changes(lambda completions: len(enclosed))


def test_the_trials_of_a_sweep_do_not_see_each_others_attributes():
    class Counts:
        def __init__(self):
            self.calls = 0

        def __call__(self, completions):
            self.calls += 1
            return [self.calls]

    scorer, counts = Scorer(), []
    scorer.load(cloudpickle.dumps([RewardConfig(fn=Counts())]), [])
    scorer.warm_up(0)
    for run in "aababc":
        call = RewardRequest("row", "", {}, ["text"], None, run=run)
        counts += scorer.score(0, call).scores
        assert scorer.has_changed(0, call)
    assert counts == [1, 2, 1, 3, 2, 1]
