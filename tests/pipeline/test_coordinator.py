"""What the loop waits for. Its actors are stand-ins, so that one of them can take for ever."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from actors.types import PolicyVersion
from pipeline import coordinator
from pipeline.config.schema import CoordinatorConfig, TrlConfig
from pipeline.events import DriverChannel
from pipeline.inputs.schedule import Schedule, TrainingPosition
from tests.scored import scored_batch


def progress(monkeypatch, staleness, stuck):
    """The batches that are started, and those that are trained on, while `stuck` never ends."""
    monkeypatch.setattr(coordinator, "trained", Mock())
    monkeypatch.setattr(coordinator, "prompt_marks", lambda _: {})

    def outcome(name):
        future = asyncio.get_running_loop().create_future()
        if name != stuck:
            future.set_result(scored_batch([[[0, 1]]]))
        return future

    async def publication(take):
        await take("a bucket")
        return []

    async def run():
        schedule = Schedule(TrlConfig(max_steps=5, eval_steps=1), prompts=4, completions_per_step=8)
        spec = Mock(
            schedule=schedule, cursor=TrainingPosition(), policy=PolicyVersion("run", 1, 0), health=None, resample=0
        )
        spec.plan.max_staleness, spec.evaluate_first, spec.takes_orders = staleness, False, False
        spec.plan.recovery = CoordinatorConfig()
        generators = Mock(stranded=outcome(stuck), stage=lambda policy, _: outcome(f"copy of {policy.version}"))
        rollouts = SimpleNamespace(training=Mock(side_effect=outcome), evaluation=lambda *_: outcome("evaluation"))
        learners = SimpleNamespace(train=AsyncMock(), publication=publication)
        loop = coordinator.Coordinator(spec, generators, rollouts, learners, DriverChannel(asyncio.get_running_loop()))
        running = asyncio.create_task(loop.run())
        for _ in range(1000):
            await asyncio.sleep(0)
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
        return rollouts.training.call_count, learners.train.call_count

    return asyncio.run(run())


@pytest.mark.parametrize(("staleness", "expected"), [(0, (1, 1)), (1, (5, 5))])
def test_learners_wait_for_the_copying_of_weights_only_when_the_stages_take_turns(monkeypatch, staleness, expected):
    assert progress(monkeypatch, staleness, stuck="copy of 1") == expected


@pytest.mark.parametrize(("staleness", "started"), [(0, 1), (1, 3), (2, 4)])
def test_sampling_goes_on_during_an_evaluation_as_far_as_staleness_allows(monkeypatch, staleness, started):
    assert progress(monkeypatch, staleness, stuck="evaluation") == (started, 1)
