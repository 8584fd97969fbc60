"""Time the data part of preparing a run: reading, tokenising, checking the rewards and the digest.

    python benchmarks/data.py [--rows 1000000] [--format jsonl] [section.key=value ...]

The prompts are distinct word problems of about 45 words, in the chat template. The last line is JSON. Imports and
writing the file are not timed. Memory is the process's peak, which needs Linux or macOS.
"""

import argparse
import csv
import json
import pickle
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path

from pipeline.config.load import load_config
from pipeline.inputs.model_source import find_source, load_tokenizer
from pipeline.inputs.prompt_sets import check_rewards_on, tokenise
from pipeline.inputs.tables import read_tables

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def problems(count: int) -> Iterator[dict[str, str]]:
    """Words are drawn from 50,000 by Zipf's law, and nearly every answer differs."""
    chance, syllables = random.Random(0), [c + v for c in "bcdfghlmnprstvw" for v in "aeiou"]
    words = ["".join(chance.choices(syllables, k=1 + (rank > 50) + (rank > 3000))) for rank in range(50_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    for _ in range(count):
        a, b = chance.randrange(10**6), chance.randrange(1000)
        story = " ".join(chance.choices(words, cum_weights=weights, k=40))
        yield {"question": f"{story}. What is {a} plus {b}?", "answer": str(a + b)}


def write(path: Path, rows: Iterator[dict[str, str]]) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        batches = map(pyarrow.RecordBatch.from_pylist, iter(lambda: list(islice(rows, 10_000)), []))
        pyarrow.parquet.write_table(pyarrow.Table.from_batches(batches), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def peak_gb() -> float:
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--format", choices=["jsonl", "csv", "parquet"], default="jsonl")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, f"train.{arguments.format}"), problems(arguments.rows))
        data = {"train": str(path), "prompt_column": "question", "chat": True}
        config = load_config({"model": MODEL, "data": data, "rewards": ["correctness"]}, arguments.overrides)
        tokenizer, before = load_tokenizer(find_source(config)), peak_gb()

        began, marks = time.monotonic(), [time.process_time()]
        tables = read_tables(config.data)
        marks.append(time.process_time())
        train, held_out = tokenise(tables, config, tokenizer, 8192)
        marks.append(time.process_time())
        check_rewards_on(train, held_out, config.rewards, config.search_path)
        marks.append(time.process_time())
        train.digest()
        marks.append(time.process_time())
        seconds = time.monotonic() - began

    parts = ("read", "tokenise", "check", "digest")
    cpu = {part: round(marks[index + 1] - marks[index], 2) for index, part in enumerate(parts)}
    result = {"prompts": len(train), "tokens": sum(train.lengths), "seconds": round(seconds, 1), "cpu_seconds": cpu}
    memory = {"gb_before": before, "peak_gb": peak_gb(), "pickled_gb": round(len(pickle.dumps(train)) / 1e9, 3)}
    print(json.dumps(result | memory))


if __name__ == "__main__":
    main()
