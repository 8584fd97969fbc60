"""How an attempt moves weights, with the real loop and the models in this process."""

import itertools
from dataclasses import replace

import pytest

import pipeline
from actors.generation.actor import Generator
from actors.generation.transformers_engine import TransformersEngine
from actors.learning.trainer import Learner
from pipeline import run
from tests.projects import read_lines

pytestmark = pytest.mark.usefixtures("in_process")

QUICK = ["rewards=[{fn: 'mine.py:letters'}]", "trl.max_steps=2", "trl.eval_steps=1"]


def noting(monkeypatch, happened, owner, name, label):
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: happened.append(label) or method(*arguments))


def test_on_a_shared_gpu_the_engine_sleeps_for_the_learner_which_frees_its_cache_before_the_engine_wakes(
    project, monkeypatch
):
    def sharing(*arguments, **options):
        plan = make_plan(*arguments, **options)
        return replace(plan, engine=replace(plan.engine, sleeps=True))

    happened, make_plan = [], run.make_plan
    monkeypatch.setattr(run, "make_plan", sharing)
    monkeypatch.setattr("torch.cuda.empty_cache", lambda: happened.append("free"))
    noting(monkeypatch, happened, Generator, "sleep", "sleep")
    noting(monkeypatch, happened, Generator, "load_files", "awake")
    noting(monkeypatch, happened, TransformersEngine, "generate", "awake")
    noting(monkeypatch, happened, Learner, "train_on", "train")
    noting(monkeypatch, happened, Learner, "write_weights", "write")
    pipeline.train("config.yaml", QUICK)

    order = [label for label, _ in itertools.groupby(happened)]
    sending = ["write", "free", "awake"]
    assert "sleep" in order[: order.index("write")]
    assert order[order.index("write") :] == sending + ["sleep", "train", "free", *sending] * 2


def test_the_base_of_a_whole_model_is_not_published(project, monkeypatch):
    happened = []
    noting(monkeypatch, happened, Learner, "train_on", "train")
    noting(monkeypatch, happened, Learner, "write_weights", "write")
    lines = read_lines(pipeline.train("config.yaml", [*QUICK, "lora=null"]) / "metrics.jsonl")[1:]
    assert happened == ["train", "write"] * 2
    assert max(line["sampling/sampling_logp_difference/max"] for line in lines) < 1e-3
