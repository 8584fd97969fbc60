"""The real loop over a real generator, reward pool and learner, with the models in this process."""

import asyncio
import os
import signal
import subprocess
import sys
import threading

import pytest

import pipeline
from actors.errors import FailingRewardError, StoppedError, TrainingError
from actors.generation.actor import Generator
from actors.generation.router import GeneratorRouter
from actors.learning.trainer import Learner
from pipeline.config.load import load_config
from pipeline.events import Control, DriverChannel, Evaluated, Trained
from pipeline.run import prepare_to_resume, run_prepared
from tests.projects import assert_same_run, read_lines

pytestmark = pytest.mark.usefixtures("in_process")

QUICK = ["rewards=[{fn: 'mine.py:letters'}]", "trl.eval_on_start=false"]


def train(*overrides, callback=None):
    return run_prepared(prepare_to_resume(load_config("config.yaml", [*QUICK, *overrides])), callback)


def checkpoints(run):
    return sorted(path.name for path in run.glob("checkpoints/checkpoint-*"))


def test_the_coordinator_imports_neither_torch_nor_trl():
    code = "import sys, pipeline.coordinator; print({'torch', 'trl', 'transformers'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(("staleness", "started"), [(0, 1), (1, 3), (2, 4)])
def test_sampling_goes_on_during_an_evaluation_as_far_as_staleness_allows(project, monkeypatch, staleness, started):
    happened, generate, emit = [], GeneratorRouter.generate, DriverChannel.emit

    def noting_requests(router, requests):
        happened.append("batch" if requests[0].sampling.temperature else "held out")
        return generate(router, requests)

    monkeypatch.setattr(GeneratorRouter, "generate", noting_requests)
    monkeypatch.setattr(DriverChannel, "emit", lambda self, event: happened.append(type(event)) or emit(self, event))
    run = train("trl.eval_steps=1", f"rollout.max_staleness={staleness}")
    assert happened[: happened.index(Evaluated)].count("batch") == started
    assert [line["staleness"] for line in read_lines(run / "metrics.jsonl")] == [min(n, staleness) for n in range(4)]


def test_above_staleness_0_the_learners_go_on_while_a_generator_is_slow_to_take_weights(project, monkeypatch):
    second_step, receive, train_on = threading.Event(), Generator.receive_file, Learner.train_on

    async def slow_to_receive(generator, policy, shard):
        if policy.version == 1:
            assert await asyncio.to_thread(second_step.wait, 60), "the learners waited for this copy"
        await receive(generator, policy, shard)

    def noting_steps(learner, batch):
        if learner.state.global_step == 1:
            second_step.set()
        return train_on(learner, batch)

    monkeypatch.setattr(Generator, "receive_file", slow_to_receive)
    monkeypatch.setattr(Learner, "train_on", noting_steps)
    assert len(read_lines(train("rollout.max_staleness=1") / "metrics.jsonl")) == 4


def test_a_callback_and_a_stop_request_each_save_first_and_the_run_resumes_to_the_same_bits(project):
    def at_step_1(event):
        return Control(evaluate=True, finish=True) if isinstance(event, Trained) else None

    def stop_after_step_2(event):
        if isinstance(event, Trained):
            os.kill(os.getpid(), signal.SIGTERM)

    unbroken = train("output_dir=unbroken")
    run = train(callback=at_step_1)
    (line,) = read_lines(run / "metrics.jsonl")
    assert ("eval/reward" in line, checkpoints(run)) == (True, ["checkpoint-1"])
    with pytest.raises(StoppedError, match="Step 2 is saved"):
        train(callback=stop_after_step_2)
    assert_same_run(train(), unbroken, but="eval/")


def test_a_health_rule_that_stops_the_run_saves_the_steps_before(project):
    (project / "mine.py").write_text(
        "def letters(completion_ids, trainer_state):\n"
        "    return [n * (trainer_state.global_step < 1) for n, _ in enumerate(completion_ids)]"
    )
    with pytest.raises(TrainingError, match=r"health\.reward_std"):
        train("health.reward_std=stop", "trl.max_steps=9")
    assert checkpoints(project / "run") == ["checkpoint-3"]


def test_a_reward_that_keeps_failing_stops_the_run(project):
    (project / "mine.py").write_text("def letters(completions): raise ConnectionError('the judge is down')")
    with pytest.raises(FailingRewardError, match=r"'letters'.*the judge is down"):
        train()


def test_an_error_in_the_background_costs_no_finished_step(project):
    (project / "mine.py").write_text(
        "def letters(completion_ids, trainer_state):\n"
        "    return [ids[0] % 2 for ids in completion_ids] if trainer_state.global_step < 2 else 'broken'"
    )
    with pytest.raises(RuntimeError, match="'letters' returned a str"):
        train()
    assert checkpoints(project / "run") == ["checkpoint-2"]


def test_a_failed_last_evaluation_loses_no_training_and_the_run_can_be_extended(project):
    (project / "mine.py").write_text(
        "import os\ndef letters(completion_ids, trainer_state):\n"
        "    fixed = os.path.exists(os.path.join(os.path.dirname(__file__), 'fixed'))\n"
        "    return [ids[0] % 2 for ids in completion_ids] if fixed or trainer_state.global_step < 4 else 'broken'"
    )
    with pytest.raises(RuntimeError, match="'letters' returned a str"):
        pipeline.train("config.yaml")
    before = read_lines(project / "run/metrics.jsonl")

    (project / "fixed").touch()
    *same, last = read_lines(pipeline.train("config.yaml") / "metrics.jsonl")
    assert same == before[:-1]
    assert last.items() > before[-1].items()
    assert "eval/reward" in last

    run = pipeline.train("config.yaml", ["trl.max_steps=6", "trl.save_strategy=no", "trl.beta=0.1"])
    assert [line["kl"] is not None for line in read_lines(run / "metrics.jsonl")[1:]] == [False] * 4 + [True] * 2
    with pytest.raises(ValueError, match="is at step 6"):
        pipeline.train("config.yaml")
