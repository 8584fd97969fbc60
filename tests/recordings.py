"""Recording a run whose batches are made up, without Ray."""

from contextlib import contextmanager
from types import SimpleNamespace

from pipeline.config.schema import Config
from pipeline.driver.recorder import recording
from pipeline.events import Evaluated, Trained
from pipeline.inputs.schedule import Schedule, TrainingPosition
from pipeline.monitor.tracking import tracking
from pipeline.run_folder.remote import open_run_folder

STEP = {"reward": 0.5, "reward_std": 0.5, "kl": None, "staleness": 0, "step_time": 2.0}


def config_for(output_dir="run", **sections):
    rewards = [{"fn": "correctness"}, {"fn": "length", "name": "audit", "eval_only": True}]
    values = {"model": "tiny", "output_dir": output_dir, "data": {"train": "train.jsonl"}, "rewards": rewards}
    return Config.model_validate(values | sections)


def records_of(groups):
    """`groups[prompt]` is a list of texts with their scores."""
    return [
        {
            "position": position,
            "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"question {position}"}],
            "completion": [{"role": "assistant", "content": text}],
            "tokens": len(text),
            "finish_reason": "stop",
            "reward": score,
            "advantage": score - sum(score for _, score in group) / len(group),
            "rewards": {"correctness": score},
            "failures": {},
            "extra": {},
        }
        for position, group in enumerate(groups)
        for text, score in group
    ]


VARIED = records_of([[(f"right {n}", 1.0), (f"wrong {n}", 0.0)] for n in range(4)])


@contextmanager
def attempt(config, first_step=0, quiet=False, group=None):
    schedule, start = Schedule(config.trl, 100, config.completions_per_step), TrainingPosition(first_step, first_step)
    folder, turns = open_run_folder(config.output_dir), iter(schedule.batches(start))
    with (
        folder.locked(),
        tracking(config, "abc123", group, first_step) as track,
        folder.attempt(config.plain() | {"run": {"format_version": 1}}, start),
        recording(SimpleNamespace(config=config, schedule=schedule), folder, track, start, quiet) as record,
    ):
        yield SimpleNamespace(
            recorder=record,
            train=lambda metrics=None, records=VARIED: record(Trained(next(turns), [STEP | (metrics or {})], records)),
            evaluate=lambda step, metrics, records=VARIED: record(Evaluated(step, metrics, records)),
        )
