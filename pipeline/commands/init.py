"""`grpo init`: a project that trains as it is."""

import json
import os
import random
import shlex
from importlib.resources import files
from pathlib import Path

from actors.errors import InputError

_HELD_OUT = 64
_PEOPLE = (("Mia", "she"), ("Ben", "he"), ("Emma", "she"), ("Tom", "he"), ("Anna", "she"), ("Max", "he"))
_THINGS = ("apples", "books", "cards", "coins", "cookies", "marbles", "pencils")


def init(folder: Path) -> str:
    """Write the project, and return the commands to run next."""
    templates = files(__package__) / "templates"
    rows = _questions()
    contents = {name: (templates / name).read_text() for name in ("config.yaml", "my_rewards.py")}
    contents |= {"train.jsonl": "".join(rows[_HELD_OUT:]), "eval.jsonl": "".join(rows[:_HELD_OUT])}
    taken = [name for name in contents if os.path.lexists(folder / name)]
    if taken:
        raise InputError(f"{folder} already has {', '.join(taken)}, and nothing is overwritten. Choose another folder.")
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in contents.items():
            with (folder / name).open("x") as file:
                written.append(folder / name)
                file.write(text)
    except OSError as error:
        for path in written:
            path.unlink()
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another folder.") from None

    steps = [] if folder.resolve() == Path.cwd() else [f"cd {shlex.quote(str(folder))}"]
    steps += ["grpo check config.yaml", "grpo train config.yaml", "grpo eval runs/first", "grpo chat runs/first"]
    steps += ["grpo export runs/first model"]
    return f"Wrote {', '.join(contents)} to {folder}. Next:" + "".join(f"\n  {step}" for step in steps)


def _questions() -> list[str]:
    """Return word problems as JSON lines. No calculation comes twice, so the held-out ones are really new."""
    draw = random.Random(0)
    sums = [(a, b) for a in range(2, 19) for b in range(1, min(a, 20 - a) + 1)]
    differences = [(a, -b) for a in range(3, 20) for b in range(1, min(a, 10))]
    rows = []
    for start, change in sums + differences:
        name, pronoun = draw.choice(_PEOPLE)
        things = draw.choice(_THINGS)
        if change > 0:
            event, when = f"{draw.choice(('finds', 'gets', 'buys'))} {change} more", "now"
        else:
            event, when = f"{draw.choice(('loses', 'sells', 'gives away'))} {-change}", "left"
        question = f"{name} has {start} {things} and {event}. How many {things} does {pronoun} have {when}?"
        rows.append(json.dumps({"question": question, "answer": str(start + change)}) + "\n")
    draw.shuffle(rows)
    return rows
