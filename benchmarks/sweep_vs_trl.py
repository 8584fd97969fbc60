"""`grpo-tune examples/sweep.yaml`, against its configs run in turn with stock TRL.

    python benchmarks/sweep_vs_trl.py [FOLDER] [--without-early-stopping]

TRL gets a process a config, as from a shell loop. One config is timed for each `beta`, and the times are scaled to all
of them. It is the sweep's winner but for `beta`, whose completions are short, so that the choice does not favour the
sweep. TRL runs in float32 without gradient checkpointing, with the pipeline's settings for glibc's allocator, and is
evaluated only at the end. FOLDER keeps the sweeps. The last line is JSON.
"""

import argparse
import csv
import json
import math
import os
import statistics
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
    lines = [json.loads(line) for file in folder.glob("*/metrics.jsonl") for line in file.read_text().splitlines()]
    completions = [int(row["completions"]) for row in rows]
    return {
        "seconds": round(seconds),
        "peak_gb": round(peak, 1),
        "whole_runs": round(sum(completions) / max(completions), 2),
        "evaluation_share": round(sum(line.get("time/evaluation", 0) for line in lines) / seconds, 3),
        "winner": {key: json.loads(rows[0][key]) for key in ("beta", "num_generations", "learning_rate")},
        **{key: round(float(rows[0][key]), 3) for key in ("metric", "ci_low", "ci_high")},
    }


def stock(folder: Path, winner: dict[str, Any]) -> dict[str, Any]:
    from pipeline.config import yaml_text

    settings, timed = yaml_text.read(CONFIG), []
    space = settings["tune"]["space"]
    for beta in space["beta"]:
        point, result = winner | {"beta": beta}, folder / f"trl-{beta}.json"
        command = [sys.executable, __file__, "--trial", json.dumps([settings, point]), result]
        seconds, peak = measure(command, environment(tuned=True) | dict(os.environ))
        metric = statistics.fmean(json.loads(result.read_text()))
        timed.append(point | {"seconds": round(seconds), "peak_gb": round(peak, 1), "metric": round(metric, 3)})
        print("TRL", timed[-1], flush=True)
    configs = math.prod(map(len, space.values()))
    return {"seconds": round(statistics.fmean(each["seconds"] for each in timed) * configs), "timed": timed}


def main(folder: Path, methods: list[str]) -> None:
    if folder.exists() and any(folder.iterdir()):
        sys.exit(f"{folder} is not empty, and a sweep would resume from it.")
    results: dict[str, Any] = {}
    for name in methods:
        results[name] = ours(folder / name, name)
        print(name, results[name], flush=True)
    trl = stock(folder, results["halving"]["winner"])
    for each in results.values():
        each["speedup"] = round(trl["seconds"] / each["seconds"], 2)
    print(json.dumps(results | {"trl": trl}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--without-early-stopping", action="store_true", help="also run every trial to its end")
    parser.add_argument("--trial", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.trial:
        stock_trial(*json.loads(arguments.trial[0]), Path(arguments.trial[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            methods = ["halving", "none"] if arguments.without_early_stopping else ["halving"]
            main(Path(arguments.folder or temporary).absolute(), methods)
