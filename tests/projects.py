"""A user's folder, and reading what a run leaves in it."""

import json

import torch
import yaml
from safetensors.torch import load_file

REWARD_FILE = """
def letters(completions, **kwargs):
    return [sum(c.isalpha() for c in completion[0]["content"]) / 10 for completion in completions]
"""


def write_project(folder, model, **sections):
    rows = [{"question": f"what is {a} plus {a * 3}?", "answer": str(a * 4)} for a in range(1, 12)]
    write_lines(folder / "train.jsonl", rows[:8])
    write_lines(folder / "eval.jsonl", rows[8:])
    (folder / "mine.py").write_text(REWARD_FILE)
    config = {
        "model": str(model),
        "output_dir": "run",
        "data": {"train": "train.jsonl", "eval": "eval.jsonl", "prompt_column": "question", "chat": True},
        "rewards": [{"fn": "mine.py:letters"}, {"fn": "correctness", "weight": 2.0}],
        "lora": {"r": 4, "lora_alpha": 8},
        "trl": {"num_generations": 4, "max_completion_length": 8, "max_steps": 4, "learning_rate": 0.01},
        "rollout": {"completions_per_step": 16},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config | sections))
    return folder


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def weights(run):
    (file,) = (run / "model").glob("*.safetensors")
    return load_file(file)


def untimed(line):
    return {key: value for key, value in line.items() if key != "step_time" and "time/" not in key}


def assert_same_run(ours, unbroken, but="step_time"):
    torch.testing.assert_close(weights(ours), weights(unbroken), rtol=0, atol=0)
    lines, expected = (
        [{k: v for k, v in untimed(line).items() if but not in k} for line in read_lines(run / "metrics.jsonl")]
        for run in (ours, unbroken)
    )
    assert lines == expected


def snapshot(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}
