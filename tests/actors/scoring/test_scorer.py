import asyncio
import functools
import re
import sys
from array import array
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from ray import cloudpickle

from actors.errors import InputError, RunError
from actors.scoring.calls import Failure, RewardRequest, TrainerState
from actors.scoring.checks import check_rewards
from actors.scoring.config import RewardConfig, with_names
from actors.scoring.loading import temporary_imports
from actors.scoring.reward import Reward
from actors.scoring.scorer import Scorer

IDS = [array("i", [7]), array("i", [8, 9])]
CALL = RewardRequest("row 1", "two and two?", {"answer": "4"}, ["4", "five"], IDS, TrainerState(global_step=3))


def score(fn, search_path=(), calls=1, **options):
    with temporary_imports([]):
        scorer = Scorer()
        scorer.load(cloudpickle.dumps([RewardConfig(fn=fn, **options)]), [*map(str, search_path)])
        return [scorer.score(0, CALL) for _ in range(calls)][-1]


def check(fn, rows=({"answer": "4"},), search_path=(), **options):
    check_rewards([RewardConfig(fn=fn, **options)], search_path, [{f"line {n}": row for n, row in enumerate(rows, 1)}])


def test_a_reward_gets_trls_keywords():
    def reward(prompts, completions, completion_ids, answer, trainer_state, log_metric, log_extra, **rest):
        assert (prompts, answer, completion_ids, rest) == (["two and two?"] * 2, ["4", "4"], [[7], [8, 9]], {})
        log_metric("seen", 2)
        log_extra("shouted", [text.upper() for text in completions])
        return [trainer_state.global_step, None]

    result = score(reward)
    assert (result.scores, result.metrics) == ([3.0, None], [("seen", 2.0)])
    assert result.extras == [{"shouted": "4"}, {"shouted": "FIVE"}]


class Scaled:
    def __init__(self, by=1):
        self.by = by

    def __call__(self, completions):
        return [self.by * len(text) for text in completions]


async def later(completions, by=1):
    await asyncio.sleep(0)
    return Scaled(by)(completions)


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda completions: [2, 8], {}),
        (lambda completions: np.array([2, 8], dtype=np.float32), {}),
        (lambda completions: torch.tensor([2.0, 8.0]), {}),
        (lambda completions: (np.int64(2), torch.tensor(8.0)), {}),
        (Scaled(2), {}),
        (Scaled, {"by": 2}),
        (later, {"by": 2}),
        (functools.partial(later, by=2), {}),
    ],
)
def test_any_callable_gets_only_the_keywords_it_accepts(fn, args):
    assert score(fn, args=args).scores == [2.0, 8.0]


def test_async_calls_share_one_loop():
    loops = set()

    async def reward(completions):
        loops.add(asyncio.get_running_loop())
        return [len(loops)] * 2

    assert score(reward, calls=3).scores == [1, 1]


def test_nan_and_infinity_fail_only_their_own_completion():
    for bad in (float("nan"), float("-inf")):
        assert score(lambda bad=bad: [bad, True]).scores == [Failure(f"it returned {bad}"), 1.0]


@pytest.mark.parametrize("bad", [10**400, -(10**5000), Fraction(10**400), Decimal("sNaN")], ids=range(4))
def test_a_number_that_no_float_holds_fails_only_its_own_completion(bad):
    failed, scored = score(lambda: [bad, 1e200]).scores
    assert ("no float holds" in failed.cause, scored) == (True, 1e200)


def test_only_a_reward_that_names_finish_reasons_gets_them():
    assert score(lambda finish_reasons: [reason is None for reason in finish_reasons]).scores == [1, 1]
    assert score(lambda **keywords: ["finish_reasons" in keywords] * 2).scores == [0, 0]
    check(lambda completions, finish_reasons: 0)


@pytest.mark.parametrize(("fn", "cause"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: sys.exit(3), "SystemExit")])
def test_an_exception_is_a_failure_with_its_cause_and_line(fn, cause):
    assert re.match(rf"{cause}.*test_scorer\.py, line \d+", score(fn).cause)


@pytest.mark.parametrize("returned", [[1.0], [1, 2, 3], 1.0, None, "ab", ["1", "2"], [[1], [2]], {0: 1, 1: 1}])
def test_a_result_of_the_wrong_length_or_type_names_the_reward(returned):
    with pytest.raises(RunError, match="reward 'mine'"):
        score(lambda: returned, name="mine")


def test_rewards_load_from_files_and_modules_with_their_helpers(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").write_text("from .prices import PRICE\ndef price(): return [PRICE] * 2")
    (tmp_path / "shop/prices.py").write_text("PRICE = 5")
    (tmp_path / "mine.py").write_text("def late():\n    import shop\n    return shop.price()")
    assert score(f"{tmp_path}/mine.py:late").scores == [5, 5]
    assert score("shop:price", [tmp_path]).scores == score("shop.price", [tmp_path]).scores == [5, 5]
    assert "shop" not in sys.modules


def test_a_users_rewards_file_can_build_on_the_built_ins(tmp_path):
    source = "from rewards import correctness\ndef double(**kw): return [2 * s for s in correctness(**kw)]"
    (tmp_path / "rewards.py").write_text(source)
    assert score(f"{tmp_path}/rewards.py:double", [tmp_path]).scores == [2, 0]
    assert score("correctness", [tmp_path]).scores == [1, 0]


def test_two_rewards_with_one_function_name_get_two_names():
    rewards = [{"fn": "a.py:score"}, {"fn": "b.py:score"}, {"fn": Scaled()}, {"fn": "length", "name": "score_2"}]
    names = [reward.name for reward in with_names([RewardConfig(**reward) for reward in rewards])]
    assert names == ["score", "score_3", "Scaled", "score_2"]


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        ("corectness", {}, "Did you mean 'correctness'"),
        ("/nowhere/mine.py:f", {}, "does not exist"),
        ("no_such_module:f", {}, "No module named 'no_such_module'"),
        ("json:lods", {}, "Did you mean 'loads'"),
        ("json:__doc__", {}, "no callable"),
        ("length", {"args": {"max_token": 5}}, "Did you mean 'max_tokens'"),
        ("length", {"args": {"max_tokens": "many"}}, "args.max_tokens.*integer"),
        ("length", {}, "give max_tokens"),
        ("correctness", {"args": {"column": "gold"}}, "no column 'gold'"),
        (lambda completions, answers: 0, {}, "needs 'answers'.*Did you mean 'answer'"),
        (lambda completions, /: 0, {}, "positional-only"),
        (later, {"args": {"bye": 1}}, "Did you mean 'by'"),
        (torch.nn.Linear(1, 1), {}, "needs 'input'"),
    ],
)
def test_a_reward_that_cannot_work_is_refused(fn, options, message):
    with pytest.raises(InputError, match=message):
        check(fn, **options)


@pytest.mark.parametrize("source", ["import no_such_module", "def f(:", "raise SystemExit(1)", "1 / 0"])
def test_a_file_that_does_not_import_is_refused_with_its_line(tmp_path, source):
    (tmp_path / "mine.py").write_text(f"\n{source}\n")
    with pytest.raises(InputError, match=r"does not load.*mine\.py, line 2"):
        check(f"{tmp_path}/mine.py:f")


def test_empty_gold_answers_are_reported_at_load(caplog):
    check("correctness", [{"answer": "4"}, {"answer": " "}, {"answer": None}])
    assert "skip 2 of 3 rows" in caplog.text
    assert "line 2; line 3" in caplog.text
    with pytest.raises(InputError, match="in every row"):
        check("correctness", [{"answer": ""}])


def test_a_column_named_like_a_built_ins_option_is_not_its_value():
    reward = Reward(RewardConfig(fn="length", args={"max_tokens": 2}))
    assert reward({"completion_ids": [[0] * 3], "margin": ["wide"]}) == [0.5]


def test_no_is_false_only_for_an_option_that_is_a_bool():
    class Object:
        def __init__(self, label, strict=True):
            self.values = [label == "no", strict is False]

        def __call__(self):
            return self.values

    def function(label, strict: bool):
        return [label == "no", strict is False]

    for fn in (Object, function):
        assert Reward(RewardConfig(fn=fn, args={"label": "no", "strict": "No"}))({}) == [True, True]
