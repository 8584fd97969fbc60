"""Several trials in flight on one learner."""

import asyncio
import itertools
import os
import signal
import threading
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import partial

import pytest
import ray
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
from pipeline.run_folder.folder import RunFolder
from tests.in_process import LocalLearners, models_in_this_process
from tests.projects import weights
from tests.tiny import make_tokenizer
from tests.tune.test_sweep import run_sweep, write_sweep
from tune.trials import resources


def noting(monkeypatch, happened, owner, name, label):
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: happened.append(label) or method(*given, **named))


def start_together(monkeypatch, trials):
    """Ray Tune may take longer to start a trial than a tiny one takes to end."""
    run, barrier, started = Coordinator.run, asyncio.Barrier(trials), itertools.count()

    async def together(coordinator):
        if next(started) < trials:
            await barrier.wait()
        await run(coordinator)

    monkeypatch.setattr(Coordinator, "run", together)


def assert_same_as_alone(project, row, key, section=""):
    with models_in_this_process():
        keys = [f"output_dir=alone-{row['trial']}", f"{section}{key}={row[key]}", "trl.eval_strategy=no"]
        alone = pipeline.train("config.yaml", keys)
    torch.testing.assert_close(weights(project / "run" / row["trial"]), weights(alone), rtol=0, atol=0)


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

    write_sweep(project, tiny_model, space={"beta": [0, 0.1, 0.2]})
    happened, trained, make_plan, real_train_on = [], [], resources.make_plan, Learner.train_on
    monkeypatch.setattr(Learner, "train_on", train_on)
    start_together(monkeypatch, 3)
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
    assert_same_as_alone(project, next(row for row in rows if row["beta"] == "0.1"), "beta", "trl.")


@pytest.mark.long
@pytest.mark.usefixtures("local_ray")
def test_trials_on_a_learner_that_is_killed_go_on_from_their_checkpoints(project, tiny_model, monkeypatch, caplog):
    def kill_once_both_have_saved(folder, *arguments):
        commit(folder, *arguments)
        if len(list(project.glob("run/*/checkpoints/checkpoint-1"))) == 2 and not killed:
            actors = ray._private.state.actors().values()
            killed.extend(a["Pid"] for a in actors if (a["ActorClassName"], a["State"]) == ("RayTrainWorker", "ALIVE"))
            os.kill(killed[0], signal.SIGKILL)

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    write_sweep(project, tiny_model, space={"lora.r": [2, 8]}, max_concurrent=2)
    killed, commit = [], RunFolder.commit_checkpoint
    monkeypatch.setattr(resources, "_most_learner_sets", lambda *_: 1)
    monkeypatch.setattr(RunFolder, "commit_checkpoint", kill_once_both_have_saved)
    start_together(monkeypatch, 2)
    rows = run_sweep("trl.save_total_limit=4")
    assert len(killed) == 1 and caplog.text.count("The attempt has ended") == 2
    for row in rows:
        assert_same_as_alone(project, row, "lora.r")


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
