import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.scoring.calls import Failure
from pipeline.config import yaml_text
from pipeline.config.schema import HealthConfig
from pipeline.monitor.health import Health
from pipeline.monitor.trends import History, Trends, has_risen
from tests.recordings import STEP, VARIED, config_for, records_of
from tests.rewards.messages import calls, result, says
from tests.scored import scored_batch

GAP, CUT_OFF = "sampling/sampling_logp_difference/mean", "completions/clipped_ratio"
ALIKE = records_of([[(f"answer {n}", n % 2)] * 4 for n in range(4)])
COLLAPSED = records_of([[("42", n % 2)] * 4 for n in range(4)])
CONSTANT = records_of([[(f"a{n}", 0.0), (f"b{n}", 0.0)] for n in range(4)])
OVER_BUDGET = "tools/over_budget_ratio"


def episodes(make, **more):
    """Four groups of four. `make` gets the numbers of the prompt and of the completion."""
    return [record | {"completion": make(*divmod(n, 4))} | more for n, record in enumerate(ALIKE)]


SAME_CALLS = episodes(lambda prompt, n: [calls({"name": prompt}), result(f"at 12:0{n}"), says("Done.")])
OTHER_CALLS = episodes(lambda prompt, n: [calls({"name": n}), result("ok"), says("Done.")])


def held_out(right, of=64):
    return {"eval/reward": right / of}, records_of([[("text", float(n < right))] for n in range(of)])


def follow(steps, evaluations=None, earlier=(), sections=None, **health):
    """`steps` are metrics, with `records` among them. Returns the reasons to stop, by step."""
    config = config_for(health=health, trl={"beta": 0.04, "eval_steps": 5}, **sections or {})
    trends, stops = Trends(config, History(earlier, len(steps))), {}
    for step, metrics in enumerate([None, *steps], len(earlier)):
        controls = []
        if metrics is not None:
            controls.append(trends.trained(STEP | metrics | {"step": step}, metrics.get("records", VARIED)))
        if step in (evaluations or {}):
            controls.append(trends.evaluated(evaluations[step][0] | {"step": step}, evaluations[step][1]))
        if reason := "".join(str(control.fail) for control in controls if control.fail):
            stops[step] = reason
    assert trends.may_stop == ("stop" in health.values())
    return stops


def noisy(means, noise=0.05):
    generator = random.Random(1)
    return [{"reward": mean + generator.gauss(0, noise)} for mean in means]


RISING = noisy([step / 10 for step in range(10)])
UNHEALTHY = {
    "kl": ("kl", [{"kl": kl} for kl in (0, 0.1, 0.6, 0.9, 1, 2)], None, 4, "KL is 0.6, above 0.5.*learning_rate"),
    "flat": ("flat_reward", noisy([0.5] * 60), None, 50, "is flat.*Raise trl.learning_rate"),
    "flat and short": ("flat_reward", [{}] * 20, None, 20, "is flat"),
    "alike": ("identical", [{"records": ALIKE}] * 5, None, 3, "within 12 of the last 12 groups.*temperature"),
    "collapsed": ("identical", [s | {"records": COLLAPSED} for s in RISING], None, 3, "whatever the prompt.*'42'"),
    "cut off": ("cut_off", [{CUT_OFF: 0.9}] * 8, None, 5, "90% of completions are cut off.*max_completion_length"),
    "cut off and short": ("cut_off", [{CUT_OFF: 1}] * 2, None, 2, "cut off"),
    "same calls": ("identical", [{"records": SAME_CALLS}] * 5, None, 3, "within 12 of the last 12 groups"),
    "over budget": ("tool_budget", [{OVER_BUDGET: 0.25}] * 5, None, 3, "25% of episodes.*max_completion_length.*less"),
    "constant": ("constant_reward", [{"records": CONSTANT}] * 5, None, 3, "'correctness' has given every completion 0"),
    "overfit": ("held_out", RISING, {0: held_out(40), 10: held_out(20)}, 10, "from 0.625 at step 0 to 0.312.*beta"),
    "hacked": (
        "held_out",
        RISING,
        {step: ({"eval/reward": step, "eval/rewards/audit": 1 - step / 10}, []) for step in (0, 10)},
        10,
        "held-out rewards/audit has fallen",
    ),
    "sampler": ("sampler", [{GAP: 0.3}] * 5, None, 3, "disagrees with the learner.*precision"),
    "stale": ("sampler", [{GAP: 0.9, "staleness": 1}] * 5, None, 3, "Lower rollout.max_staleness"),
}


@pytest.mark.parametrize(("rule", "steps", "evaluations", "step", "words"), UNHEALTHY.values(), ids=UNHEALTHY)
def test_a_rule_warns_once_or_stops_or_is_off(caplog, rule, steps, evaluations, step, words):
    assert follow(steps, evaluations, **{rule: "off"}) == {}
    stops = follow(steps, evaluations, **{rule: "stop"})
    assert (list(stops), caplog.text) == ([step], "")
    assert follow(steps, evaluations) == {}
    (record,) = caplog.records
    assert record.step == step
    assert stops[step] == f"{record.getMessage()} To go on as it is, set health.{rule}=warn."
    assert re.search(words, record.getMessage())


HEALTHY = {
    "learns to finish": [
        s | {CUT_OFF: share} for s, share in zip(RISING, (1, 0.95, 0.9, 0.8, 0.75, 0.3), strict=False)
    ],
    "ends with every group alike": RISING + [{"reward": 1.0, "records": ALIKE}] * 5,
    "only the calls differ": [{"records": OTHER_CALLS}] * 5,
    "failed episodes": [{"records": episodes(lambda *_: [], finish_reason="failed")}] * 5,
    "a few results do not fit": [{OVER_BUDGET: share} for share in (0.05, 0.5, 0.1, 0, 0.3)],
    "a long plateau": noisy([0, 0.3, 0.6] + [1] * 500),
    "a slow rise": noisy([step / 200 for step in range(100)]),
    "a spike of KL": [{"kl": kl} for kl in (0, 0.1, 7, 0.2, 0.2, 3, 0.3)],
    "stale": [{GAP: 0.3, "staleness": 1}] * 5,
    "a reward saturates": RISING + [{"reward": 1.0, "records": CONSTANT}] * 5,
    "a harder stage": [
        line | {"stage": 1 + index // 60}
        for index, line in enumerate(noisy([0, 0.3, 0.6] + [1] * 57 + [step / 100 for step in range(60)]))
    ],
    "many steps a batch": [{"kl": kl, "epoch": n} for n, kl in enumerate((0, 0, 2, 0, 0)) for _ in range(3)],
}


@pytest.mark.parametrize("steps", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_run_draws_no_warning(caplog, steps):
    follow(steps, {0: held_out(32), 5: held_out(40), 10: held_out(36)})
    assert caplog.text == ""


def test_a_flat_training_reward_is_no_fault_while_held_out_rises(caplog):
    follow(noisy([0.5] * 60), {0: held_out(20), 40: held_out(40)})
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("rule", "later", "stops"),
    [("flat_reward", {}, []), ("flat_reward", {9: held_out(40)}, [20]), ("held_out", {9: held_out(20)}, [9])],
)
def test_the_mean_of_ranks_never_rises_so_the_rules_go_by_evaluations(rule, later, stops):
    ranks = {"rewards": [{"fn": "judge", "args": {"model": "m", "rubric": "Good?", "verdict": "rank"}}]}
    assert list(follow([{}] * 20, {0: held_out(40)} | later, sections=ranks, **{rule: "stop"})) == stops


@pytest.mark.parametrize(("ids", "stops"), [((7, 7), [10]), ((7, 8), [])])
def test_a_fall_counts_only_on_the_same_prompts(ids, stops):
    metrics, records = held_out(20)
    earlier = [{"step": 0, "eval/reward": 40 / 64, "eval/prompts_id": ids[0]}]
    found = follow(RISING, {10: (metrics | {"eval/prompts_id": ids[1]}, records)}, earlier, held_out="stop")
    assert list(found) == stops


def test_a_resumed_run_remembers_that_it_has_learned(caplog):
    earlier = [line | {"step": n, "rewards/correctness": line["reward"]} for n, line in enumerate(RISING, 1)]
    saturated = [{"reward": 1.0, "records": records_of([[(f"{n}", 1.0)] * 4 for n in range(4)])}] * 50
    follow(saturated, earlier=earlier)
    assert caplog.text == ""
    follow(saturated)
    assert len(caplog.records) == 3


def test_thresholds_are_honoured(caplog):
    follow([{"kl": 2, GAP: 0.5, CUT_OFF: 0.9}] * 6, max_kl=3, max_sampler_gap=1, max_cut_off=0.95)
    assert caplog.text == ""
    assert list(follow([{}] * 9, flat_reward="stop", flat_steps=6)) == [6]


def test_a_rule_that_cannot_stop_the_run_says_so(caplog):
    Trends(config_for(health={"kl": "stop", "held_out": "stop"}), History([], 5))
    assert ["trl.beta" in caplog.messages[0], "trl.eval_steps" in caplog.messages[1]] == [True, True]


def test_no_spread_stops_a_run_only_when_it_persists(caplog):
    health, uniform = Health(10, HealthConfig(reward_std="stop")), scored_batch([[[1, 1]]])
    *before, last = [health.check(uniform, step).fail for step in (1, 2, 3)]
    assert (before, str(last).startswith("Nothing is learned at step 3: reward_std is 0")) == ([None, None], True)
    Health(10, HealthConfig(reward_std="off")).check(uniform, 1)
    assert caplog.text == ""


def test_a_spread_near_zero_is_told_from_few_groups_that_vary(caplog):
    Health(10).check(scored_batch([[[1, 1.01]]] + [[[1, 1]]] * 20), 1)
    assert caplog.text == ""
    Health(10).check(scored_batch([[[1, 1 + 1e-6]]]), 1)
    assert "hardly tell" in caplog.text


@pytest.mark.parametrize(("action", "warnings"), [("warn", 1), ("off", 0)])
def test_a_failing_reward_need_not_stop_the_run(caplog, action, warnings):
    health = Health(10, HealthConfig(failing_reward=action, reward_std="off"))
    for step in range(1, 7):
        assert not health.check(scored_batch([[[Failure("no judge")] * 2]]), step).fail
    assert caplog.text.count("Reward 'r0' keeps failing") == warnings


def test_off_is_read_as_a_word():
    assert HealthConfig.model_validate(yaml_text.parse("kl: off", "test")).kl == "off"
    for text in ("kl: on", "max_kl: off"):
        with pytest.raises(ValueError, match=text[:-4].strip(":")):
            HealthConfig.model_validate(yaml_text.parse(text, "test"))


@given(st.lists(st.floats(-1e3, 1e3), max_size=40))
def test_what_never_goes_up_has_not_risen(values):
    assert not has_risen(sorted(values, reverse=True))
