"""The work that the speed benchmarks share: GRPO steps on GSM8K."""

import argparse
import json
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 8  # completions a prompt

_MOST_SHOTS_TRIED = 200

Row = dict[str, Any]


@dataclass(frozen=True)
class Work:
    """The first batch is the warm-up."""

    model: str
    rows: list[Row]  # in the order in which they are trained on
    prompts: int  # a step
    new_tokens: int
    on_gpu: bool
    prompt_tokens: list[int]  # of each row
    length_only: bool = False

    def settings(self, folder: Path) -> dict[str, Any]:
        """The pipeline's config, from which TRL's follows. It writes the data in `folder`."""
        folder.mkdir(parents=True)
        (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        length = {"max_tokens": self.new_tokens // 2, "margin": self.new_tokens}
        rewards = [{"fn": "correctness", "weight": 2.0}, {"fn": "length", "weight": 0.5, "args": length}]
        return {
            "model": self.model,
            "output_dir": str(folder / "run"),
            "data": {"train": str(folder / "train.jsonl")},
            "rewards": rewards[1:] if self.length_only else rewards,
            "lora": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
            "trl": {
                "beta": 0.04,
                "num_generations": GROUP,
                "max_completion_length": self.new_tokens,
                "max_steps": len(self.rows) // self.prompts,
                "shuffle_dataset": False,
            },
            "rollout": {"completions_per_step": self.prompts * GROUP},
        }


def parser(description: str | None, prompts: int, new_tokens: int, steps: int) -> argparse.ArgumentParser:
    """The arguments are the defaults of the options with their names."""
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--data", type=Path, required=True, help="JSON lines with `question` and `answer`, as GSM8K")
    made.add_argument("--model", default=MODEL, help="a Hub id or a folder (%(default)s)")
    made.add_argument("--steps", type=positive, default=steps, help="timed steps (%(default)s)")
    made.add_argument("--prompts", type=positive, default=prompts, help=f"a step, each x {GROUP} (%(default)s)")
    made.add_argument("--new-tokens", type=positive, default=new_tokens, help="at most (%(default)s)")
    return made


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("should be 1 or more")
    return int(text)


def prepare(options: argparse.Namespace, batches: int, prompt_tokens: int = 0, even: bool = False) -> Work:
    """`even` takes questions of about one length. The warm-up gets no few-shot prefix, which would only cost time."""
    try:
        lines = map(json.loads, options.data.read_text().splitlines())
        pairs = [(line["question"], line["answer"]) for line in lines]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"--data should be JSON lines with `question` and `answer`, and {options.data} is not: {error!r}")
    if len(pairs) < (count := batches * options.prompts):
        sys.exit(f"This needs {count} rows, and {options.data} has {len(pairs)}. Lower --steps or --prompts.")
    if even:
        middle = statistics.median(len(question) for question, _ in pairs)
        pairs.sort(key=lambda pair: abs(len(pair[0]) - middle))
    model = str(Path(options.model).absolute()) if Path(options.model).exists() else options.model
    # In a process of its own: if this one loaded torch, it would take a part of those pages out of the others' PSS.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        arguments = (model, pairs[:count], pairs[count:], options.prompts, options.new_tokens, prompt_tokens)
        return pool.submit(_work, *arguments).result()


def _work(
    model: str, pairs: list[tuple[str, str]], spare: list[tuple[str, str]], prompts: int, new_tokens: int, wanted: int
) -> Work:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_pretrained(model)  # so that neither side's start-up pays for a download
    tokenizer = AutoTokenizer.from_pretrained(model)

    def rows_of(some: list[tuple[str, str]], shots: list[Row]) -> list[Row]:
        return [{"prompt": [*shots, {"role": "user", "content": asked}], "answer": answer} for asked, answer in some]

    def lengths(rows: list[Row]) -> list[int]:
        chats = [row["prompt"] for row in rows]
        return list(map(len, tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]))

    shots: list[Row] = []
    for question, answer in spare[-_MOST_SHOTS_TRIED:] if wanted else ():
        more = [*shots, {"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        if statistics.mean(lengths(rows_of(pairs[prompts:], more))) <= wanted:
            shots = more
    if wanted and not shots:
        sys.exit(f"No solved example fits before the questions in {wanted} tokens. Raise --prompt-tokens, or add rows.")
    rows = rows_of(pairs[:prompts], []) + rows_of(pairs[prompts:], shots)
    return Work(model, rows, prompts, new_tokens, torch.cuda.is_available(), lengths(rows))
