import threading
from types import SimpleNamespace

import pytest

from tune.definition.config import TuneConfig
from tune.trials import trainable
from tune.trials.tuner import run_tuner

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]


def decisions(*scores):
    """Runs a job for each score under ASHA, and returns whether each was allowed past its first evaluation."""
    waiting, threads, decided = list(scores), [], []

    def job(trial, score):
        decided.append(trial.goes_on(16, score))
        trial.end()

    def start(trial):
        if not waiting:
            return False
        threads.append(threading.Thread(target=job, args=(trial, waiting.pop(0)), daemon=True))
        threads[-1].start()
        return True

    spec = SimpleNamespace(tune=TuneConfig(early_stopping="asha"), budget=SimpleNamespace(interval=16, total=64))
    run_tuner(spec, 1, start, lambda: len(decided) == len(scores))
    return decided


def test_asha_stops_a_job_that_is_below_those_before_it():
    assert decisions(0.5, 0.1, 0.9) == [True, False, True]


def test_a_job_goes_on_when_ray_tune_loses_its_trial(monkeypatch):
    monkeypatch.setattr(trainable.GrpoTrial, "step", lambda _: 1 / 0)
    assert decisions(0.5, 0.1) == [True, True]
