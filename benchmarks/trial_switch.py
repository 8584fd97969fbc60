"""How long a learner takes to switch between a sweep's LoRA trials, against loading a run from nothing. No Ray is used.

    python benchmarks/trial_switch.py [--model MODEL]

The trials have ranks 16, 8 and 32 on every linear layer, and each makes a step whenever it has the learner.
- `cold`: a run that loads the base, in a process that has done so before, from files in the page cache.
- `fresh` and `resumed`: a trial ends, and the next starts, or goes on from its checkpoint.
- `in_flight`: the learner turns to another of the trials that it holds.

The last line is JSON, with median seconds, and the process's own memory after each round of the three trials.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoTokenizer
from work import MODEL, positive

from actors.learning.commands import Assign, Command, Done, Release, Reply, Save, SendWeights
from actors.learning.config import LearnerOptions, LearnerSpec, LoraSection
from actors.learning.worker import LearnerWorker
from actors.model.loading import ModelSource
from actors.model.tokenizer import pickle_tokenizer
from actors.types import Batch, Completion, Prompt, Sample

RANKS = (16, 8, 32)


def one_step(learner: Any) -> Iterator[None]:
    completion = Completion(Prompt((5, 6, 7)), (8, 9), (0.0, 0.0), (True, True), "length")
    learner.train_on(Batch.of([Sample(completion, 1.0)]))
    yield from ()


def raise_failure(reply: Reply) -> None:
    if isinstance(reply, Done) and reply.error:
        raise reply.error


def measure(model: str, rounds: int, folder: Path) -> dict[str, Any]:
    worker = LearnerWorker(0, folder, raise_failure)
    gc.freeze()  # as a learner's process does once it has imported its libraries
    tokenizer, seconds, memory = pickle_tokenizer(AutoTokenizer.from_pretrained(model)), defaultdict(list), []

    def assignment(rank: int) -> Assign:
        lora = LoraSection(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        options, on_gpu = LearnerOptions(beta=rank / 400), torch.cuda.is_available()
        (folder / str(rank)).mkdir(exist_ok=True)
        spec = LearnerSpec(ModelSource(model), lora, options, 100, folder, on_gpu=on_gpu)
        return Assign(spec, tokenizer, folder / str(rank), trial=rank)

    def timed(kind: str, *commands: Command) -> None:
        began = time.perf_counter()
        for command in commands:
            worker.carry_out(command)
        seconds[kind].append(time.perf_counter() - began)
        worker.carry_out(SendWeights(one_step, trial=commands[-1].trial))

    for rank in RANKS:  # the warm-up, which also leaves a checkpoint of each trial
        timed("first", assignment(rank))
        worker.carry_out(Save(rank, trial=rank))
    for _ in range(rounds):
        for rank in RANKS:
            checkpoint = folder / str(rank) / "checkpoint-1"
            timed("fresh", Release(trial=rank), assignment(rank))
            timed("resumed", Release(trial=rank), replace(assignment(rank), resume_from=checkpoint))
        for rank in RANKS:
            timed("in_flight", SendWeights(lambda _: iter(()), trial=rank))
        memory.append(round(psutil.Process().memory_full_info().uss / 1e6))
    for rank in RANKS:
        worker.carry_out(Release(trial=rank))
    for rank in RANKS * rounds:
        timed("cold", replace(assignment(rank), trial=0))
    medians = {kind: round(statistics.median(seconds[kind]), 4) for kind in ("cold", "fresh", "resumed", "in_flight")}
    return {"seconds": medians, "cold_over_fresh": round(medians["cold"] / medians["fresh"], 2), "memory_mb": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a Hub id or a folder (%(default)s)")
    parser.add_argument("--rounds", type=positive, default=3, help="of the three trials (%(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(options.model, options.rounds, Path(folder))))


if __name__ == "__main__":
    main()
