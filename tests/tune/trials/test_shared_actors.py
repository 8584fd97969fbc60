"""Trials in flight on one learner, with the real loop and the models in this process."""

import asyncio
import itertools
import threading
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import partial

import pytest
import torch

import pipeline
from actors.errors import LostError, RunError
from actors.generation.actor import Generator
from actors.generation.transformers_engine import TransformersEngine
from actors.learning import shared_base
from actors.learning.commands import Assign
from actors.learning.config import LearnerOptions, LearnerSpec, LoraSection
from actors.learning.runs import Runs
from actors.learning.trainer import Learner
from actors.model.loading import ModelSource
from actors.model.tokenizer import pickle_tokenizer
from actors.runtime.placement import Placement
from pipeline.coordinator import Coordinator
from tests.in_process import LocalLearners
from tests.projects import weights
from tests.tiny import make_tokenizer
from tests.tune.test_sweep import run_sweep, write_sweep
from tune.trials import resources


def noting(monkeypatch, happened, owner, name, label):
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: happened.append(label) or method(*given, **named))


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_on_one_gpu_trials_share_their_turns_and_one_that_fails_costs_the_others_nothing(
    project, tiny_model, monkeypatch
):
    def with_a_sleeping_engine(*arguments, **options):
        plan = make_plan(*arguments, **options)
        return replace(plan, engine=replace(plan.engine, sleeps=True))

    def train_on(learner, batch):
        trained.append(learner.args.beta)
        if learner.args.beta == 0.2 and learner.state.global_step == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real_train_on(learner, batch)

    async def run_together(coordinator):
        await all_have_loaded.wait()
        await real_run(coordinator)

    write_sweep(project, tiny_model, space={"beta": [0, 0.1, 0.2]})
    happened, trained, make_plan, real_train_on = [], [], resources.make_plan, Learner.train_on
    all_have_loaded, real_run = asyncio.Barrier(3), Coordinator.run
    monkeypatch.setattr(Learner, "train_on", train_on)
    monkeypatch.setattr(Coordinator, "run", run_together)
    monkeypatch.setattr(resources, "make_plan", with_a_sleeping_engine)
    monkeypatch.setattr(resources, "_most_learner_sets", lambda *_: 1)
    monkeypatch.setattr("actors.learning.runs._is_on_device", lambda _: True)
    noting(monkeypatch, happened, shared_base, "load_base", "load")
    noting(monkeypatch, happened, Generator, "sleep", "sleep")
    noting(monkeypatch, happened, Generator, "load_files", "awake")
    noting(monkeypatch, happened, TransformersEngine, "generate", "awake")
    noting(monkeypatch, happened, Learner, "train_on", "learner")
    noting(monkeypatch, happened, Runs, "add", "learner")
    rows = run_sweep("trl.eval_steps=4", "tune.max_concurrent=3")

    assert sorted(row["status"] for row in rows) == ["completed", "completed", "failed"]
    assert sorted(trained) == [0] * 4 + [0.1] * 4 + [0.2] * 2, "no step was made twice"
    assert len(list(itertools.groupby(trained))) > 3, "they took turns"
    assert happened.count("load") == 1
    assert ("awake", "learner") not in itertools.pairwise(happened)

    monkeypatch.setattr(Coordinator, "run", real_run)
    (name,) = (row["trial"] for row in rows if row["beta"] == "0.1")
    alone = pipeline.train("config.yaml", ["output_dir=alone", "trl.beta=0.1", "trl.eval_strategy=no"])
    torch.testing.assert_close(weights(project / "run" / name), weights(alone), rtol=0, atol=0)


def rank_of(learner, first=lambda: None):
    first()
    yield learner.model.peft_config["default"].r


async def sent(learners, sender=rank_of):
    return [item async for item in learners.send_weights(sender)]


@pytest.fixture
def assignment(tiny_model, tmp_path):
    def with_rank(rank):
        spec = LearnerSpec(ModelSource(str(tiny_model)), LoraSection(r=rank), LearnerOptions(), 1, tmp_path)
        return Assign(spec, pickle_tokenizer(make_tokenizer()), tmp_path)

    return with_rank


def test_a_cancelled_trial_keeps_the_gpu_until_its_command_ends_and_is_then_forgotten(assignment, monkeypatch):
    began, may_end, happened, add = threading.Event(), threading.Event(), [], Runs.add

    def slow_add(*arguments):
        began.set()
        assert may_end.wait(60)
        return add(*arguments)

    @asynccontextmanager
    async def with_gpu():
        yield
        happened.append("awake")

    async def run():
        with closing(LocalLearners(Placement(1, 1), 60)) as learners, learners.for_trial() as other:
            await other.assign(assignment(2))
            monkeypatch.setattr(Runs, "add", slow_add)
            noting(monkeypatch, happened, Runs, "drop", "forgotten")
            with learners.for_trial() as cancelled:
                assigning = asyncio.create_task(cancelled.assign(assignment(4), with_gpu))
                await asyncio.to_thread(began.wait, 60)
                assigning.cancel()
                await asyncio.wait([assigning])
            assert happened == []
            may_end.set()
            assert await sent(other) == await sent(other) == [2]
            assert happened == ["awake", "forgotten"]

    asyncio.run(run())


@pytest.mark.parametrize("can_go_on", [True, False])
def test_only_the_trial_at_fault_is_blamed(assignment, monkeypatch, can_go_on):
    monkeypatch.setattr("actors.learning.worker._can_go_on", lambda: can_go_on)

    async def run():
        with closing(LocalLearners(Placement(1, 1), 60)) as learners:  # noqa: SIM117
            with learners.for_trial() as sound, learners.for_trial() as faulty:
                await sound.assign(assignment(2))
                await faulty.assign(assignment(4))
                with pytest.raises(RunError, match="ZeroDivisionError") as fault:
                    await sent(faulty, partial(rank_of, first=lambda: 1 / 0))
                assert not isinstance(fault.value, LostError)
                assert learners.have_failed != can_go_on
                return await sent(sound)

    if can_go_on:
        assert asyncio.run(run()) == [2]
    else:
        with pytest.raises(LostError, match="the learners have ended"):
            asyncio.run(run())
