"""Running `grpo-tune` as a user does, and reading what it leaves."""

import csv
import functools

from tests.commands import train

tune = functools.partial(train, program=("tune",))


def trials(folder):
    with (folder / "trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))
