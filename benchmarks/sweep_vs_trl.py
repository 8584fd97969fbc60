"""`grpo-tune examples/sweep.yaml`, with and without early stopping, against its configs run in turn with stock TRL.

    python benchmarks/sweep_vs_trl.py [FOLDER]

TRL gets a process a config, as from a shell loop. It runs in float32 without gradient checkpointing, with the
pipeline's settings for glibc's allocator, and is evaluated only at the end. FOLDER keeps the sweeps. The last line is
JSON.
"""

import csv
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from processes import measure
from stock_trl import environment, stock_trainer

CONFIG = Path(__file__).parents[1] / "examples" / "sweep.yaml"


def stock_trial(settings: dict[str, Any], point: dict[str, Any], result: Path) -> None:
    """Writes each held-out prompt's correctness."""
    import rewards

    def rows(name: str) -> list[dict[str, Any]]:
        data = settings["data"]
        system = {"role": "system", "content": data["system_prompt"]}
        read = map(json.loads, (CONFIG.parent / data[name]).read_text().splitlines())
        return [{"prompt": [system, {"role": "user", "content": r["question"]}], "answer": r["answer"]} for r in read]

    trainer = stock_trainer(settings, rows("train"), result.with_suffix(""), point)
    trainer.train()

    held_out, tokenizer, model = rows("eval"), trainer.processing_class, trainer.model.eval()
    tokenizer.padding_side = "left"
    chats = [row["prompt"] for row in held_out]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids = model.generate(
        **inputs.to(model.device), max_new_tokens=trainer.args.max_completion_length, do_sample=False, use_cache=True
    )
    texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].size(1) :], skip_special_tokens=True)
    result.write_text(json.dumps(rewards.correctness(completions=texts, answer=[row["answer"] for row in held_out])))


def ours(folder: Path, early_stopping: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "tune", CONFIG, f"output_dir={folder}", f"tune.early_stopping={early_stopping}"]
    seconds, peak = measure(command)
    rows = list(csv.DictReader((folder / "trials.csv").read_text().splitlines()))
    winner = {key: float(rows[0][key]) for key in ("beta", "num_generations", "learning_rate")}
    figures = {key: round(float(rows[0][key]), 3) for key in ("metric", "ci_low", "ci_high")}
    completions = sum(int(row["completions"]) for row in rows)
    return {
        "seconds": round(seconds),
        "peak_gb": round(peak, 1),
        "completions": completions,
        "winner": winner,
        **figures,
    }


def stock(folder: Path) -> dict[str, Any]:
    from pipeline.config import yaml_text
    from pipeline.report.intervals import estimate

    settings, trials, total, peak = yaml_text.read(CONFIG), [], 0.0, 0.0
    space = settings["tune"]["space"]
    for number, values in enumerate(itertools.product(*space.values())):
        point, result = dict(zip(space, values, strict=True)), folder / f"trl-{number}.json"
        command = [sys.executable, __file__, "--trial", json.dumps([settings, point]), result]
        seconds, memory = measure(command, environment(tuned=True) | dict(os.environ))
        total, peak = total + seconds, max(peak, memory)
        trials.append((estimate(json.loads(result.read_text())), point))
        print(f"TRL, {point}: {trials[-1][0].mean:.3f} in {seconds:.0f} s", flush=True)
    best, winner = max(trials, key=lambda trial: trial[0].mean)
    figures = {"metric": round(best.mean, 3), "ci_low": round(best.low, 3), "ci_high": round(best.high, 3)}
    return {"seconds": round(total), "peak_gb": round(peak, 1), "winner": winner, **figures}


def main(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        sys.exit(f"{folder} is not empty, and a sweep would resume from it.")
    results: dict[str, Any] = {}
    for name in ("asha", "none"):
        results[name] = ours(folder / name, name)
        print(name, results[name], flush=True)
    trl = stock(folder)
    for each in results.values():
        each["speedup"] = round(trl["seconds"] / each["seconds"], 2)
        each["winner_is_as_good"] = each["ci_high"] >= trl["metric"]
    print(json.dumps(results | {"trl": trl}))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--trial"]:
        stock_trial(*json.loads(sys.argv[2]), Path(sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(sys.argv[1] if sys.argv[1:] else temporary).absolute())
