from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.schema import TrlConfig
from pipeline.inputs.schedule import Schedule, TrainingPosition


def schedule(prompts=10, groups=4, **trl):
    return Schedule(TrlConfig(num_generations=2, **trl), prompts, 2 * groups)


@given(st.integers(1, 40), st.integers(0, 99))
def test_each_epoch_has_each_prompt_once(prompts, seed):
    order = schedule(prompts, seed=seed)
    for epoch in range(3):
        assert sorted(order.row(epoch * prompts + n) for n in range(prompts)) == list(range(prompts))


def test_order_follows_the_seed_and_the_epoch():
    def rows(epoch=0, **trl):
        return [schedule(20, **trl).row(20 * epoch + n) for n in range(20)]

    assert rows(seed=1) == rows(seed=2, data_seed=1) != rows(seed=2)
    assert rows(epoch=0) != rows(epoch=1)
    assert rows(shuffle_dataset=False) == list(range(20))


def test_seeds_are_too_far_apart_for_groups_to_share_a_completion():
    seeds = sorted(
        schedule(seed=s).seed(n, evaluation) for s in (1, 2) for n in range(500) for evaluation in (False, True)
    )
    assert min(b - a for a, b in pairwise(seeds)) > 1024


@given(st.integers(1, 30), st.integers(1, 4), st.data())
def test_batches_make_the_steps_and_are_the_same_after_a_resume(steps, iterations, data):
    plan = schedule(max_steps=steps, num_iterations=iterations, save_steps=3, eval_steps=5)
    batches = plan.batches(TrainingPosition())
    assert sum(batch.end.step - batch.start.step for batch in batches) == steps
    assert batches[-1].save and batches[-1].evaluate
    index = data.draw(st.integers(0, len(batches) - 1))
    assert plan.batches(batches[index].end) == batches[index + 1 :]


def test_saves_and_evaluations_fall_between_batches():
    def steps(kind, **trl):
        return [batch.end.step for batch in schedule(**trl).batches(TrainingPosition()) if getattr(batch, kind)]

    assert steps("save", max_steps=10, save_steps=3, num_iterations=2) == [4, 6, 10]
    assert steps("evaluate", max_steps=10, eval_steps=0.4) == [4, 8, 10]
    assert steps("evaluate", num_train_epochs=2, eval_strategy="epoch") == [3, 5]
    assert steps("evaluate", max_steps=9, eval_steps=2, eval_delay=5) == [6, 8, 9]
    assert steps("evaluate", num_train_epochs=3, eval_strategy="epoch", eval_delay=2) == [5, 8]
    assert steps("evaluate", max_steps=3, eval_strategy="no") == []
