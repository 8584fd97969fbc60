import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.errors import InputError
from actors.scoring.built_ins import options_not_swept
from actors.scoring.config import RewardConfig
from tune.definition.config import TuneConfig
from tune.definition.space import Space, config_keys, identity
from tune.definition.spec import planned_points, trial_count
from tune.trials.optuna_search import suggest

REWARDS = [(name, options_not_swept(RewardConfig(fn=name))) for name in ("correctness", "my.own", "judge")]
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["uniform", "randint", "loguniform", "x"]), inner)
    ),
)


@given(st.sampled_from(["uniform", "loguniform"]), st.floats(1e-9, 1e3), st.floats(1e-6, 1e4), st.integers(0, 99))
def test_draws_stay_in_range_and_differ(kind, low, width, seed):
    high = low * (1 + width)
    values = [p["a"] for p in itertools.islice(Space.parse({"a": {kind: [low, high]}}).draws(seed), 20)]
    assert len(set(values)) == 20
    assert all(low <= value <= high for value in values)


def test_loguniform_is_even_in_the_exponent_and_randint_stays_below_its_end():
    space = Space.parse({"a": {"loguniform": [1e-6, 1e-2]}, "b": {"randint": [2, 5]}})
    points = list(itertools.islice(space.draws(0), 1000))
    assert sum(point["a"] < 1e-4 for point in points) == pytest.approx(500, abs=50)
    assert {point["b"] for point in points} == {2, 3, 4}


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(0, 99))
def test_drawing_from_lists_gives_the_whole_grid_once(sizes, seed):
    space = Space.parse({f"k{n}": list(range(size)) for n, size in enumerate(sizes)})
    assert sorted(map(identity, space.draws(seed))) == sorted(map(identity, space.grid()))
    assert space.size == math.prod(sizes)


@given(JUNK)
def test_any_value_is_a_dimension_or_an_error_that_names_its_key(value):
    try:
        assert next(Space.parse({"beta": value}).draws(0)).keys() == {"beta"}
    except InputError as error:
        assert str(error).startswith("tune.space.beta")


def test_the_number_of_trials_follows_the_space():
    lists, ranges = Space.parse({"a": [1, 2, 3], "b": [1, 2]}), Space.parse({"a": {"uniform": [0, 1]}})
    assert [trial_count(TuneConfig(trials=n), lists) for n in (None, 4, 9)] == [6, 4, 6]
    assert [trial_count(TuneConfig(trials=n), ranges) for n in (None, 20)] == [8, 20]
    assert planned_points(TuneConfig(), ranges, 9)[:4] == planned_points(TuneConfig(), ranges, 4)
    assert planned_points(TuneConfig(early_stopping="none"), lists, 6) == list(lists.grid())
    with pytest.raises(InputError, match="takes lists alone"):
        trial_count(TuneConfig(search="grid"), ranges)


def test_keys_are_found_in_the_config():
    space = Space.parse({"beta": [0], "trl.seed": [1], "lora": {"r": [4]}, "rewards.my.own.args.model": ["a"]})
    keys = config_keys([*space.dimensions, "rewards.2.weight"], REWARDS)
    assert list(keys.values()) == ["trl.beta", "trl.seed", "lora.r", "rewards.1.args.model", "rewards.2.weight"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model"], "share the model"),
        (["data.train"], "share the model"),
        (["generators.count"], "share the model"),
        (["max_steps"], "equal numbers of sampled completions"),
        (["eval_steps"], "evaluated and recorded alike"),
        (["r"], "lora.r"),
        (["lora_rank"], r"as lora\.r"),
        (["rewards.corectness.weight"], "Did you mean 'correctness'"),
        (["rewards.0.fn"], "sweep weight"),
        (["rewards.judge.args.base_url"], "limits and budget"),
        (["beta", "trl.beta"], "the same key"),
    ],
)
def test_keys_that_cannot_be_swept_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        config_keys(keys, REWARDS)


def search(space, count, score):
    tried = []
    for _ in range(count):
        point = suggest(space, TuneConfig(), count, tried)
        tried.append((point, score(point), score(point) is None))
    return [point for point, _, _ in tried]


def test_optuna_closes_in_on_the_best():
    space = Space.parse({"rate": {"loguniform": [1e-8, 1]}, "modules": [["q"], ["q", "v"]]})

    def score(point):
        return None if point["rate"] > 1e-2 else -abs(math.log10(point["rate"]) + 6)

    points = search(space, 40, score)
    assert sum(1e-7 < point["rate"] < 1e-5 for point in points[20:]) > 10  # by chance, 5


def test_optuna_never_repeats_a_point():
    space = Space.parse({"a": [1, 2, 3], "b": {"randint": [0, 3]}})
    assert sorted(map(identity, search(space, 9, lambda point: point["a"]))) == sorted(map(identity, space.grid()))


def test_the_ends_of_a_range_may_be_numbers_in_quotes():
    space = Space.parse({"a": {"loguniform": ["1e-5", "1e-3"]}, "b": {"randint": ["1", 3]}})
    assert space.plain() == {"a": {"loguniform": [1e-5, 1e-3]}, "b": {"randint": [1, 3]}}


@pytest.mark.parametrize(
    ("written", "message"),
    [({"logunifrom": [1, 2]}, "Did you mean 'loguniform'"), ({"choice": [1, 2]}, "plain list")],
)
def test_a_misspelt_range_is_not_swept_as_a_rewards_option(written, message):
    with pytest.raises(InputError, match=message):
        Space.parse({"rewards.mine.args.scale": written})


def test_a_grid_too_large_to_run_is_refused_and_can_be_drawn_from():
    space = Space.parse({f"k{n}": list(range(10)) for n in range(9)})
    with pytest.raises(InputError, match="1000000000 trials"):
        trial_count(TuneConfig(), space)
    assert len(planned_points(TuneConfig(), space, trial_count(TuneConfig(trials=5), space))) == 5
