"""What the coordinator tells the learners to do, and what they reply.

Every rank gets every command. Rank 0 replies with any number of `Working` and `Sent`, and then one `Done`. Any rank
that fails replies with a `RunError` instead, and ends. Every rank sends `Written` for a `Save`, usually after the
`Done`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray

from actors.errors import RunError
from actors.learning.config import LearnerSpec
from actors.runtime.storage import StoragePath


@dataclass(frozen=True)
class Command:
    trial: int = field(default=0, kw_only=True)  # which of the runs that share the learners; 0 has them to itself


@dataclass(frozen=True)
class Assign(Command):
    """Make a run's learner, in place of any earlier one with its number. Trials with LoRA load their base only once."""

    spec: LearnerSpec
    tokenizer: bytes  # pickled, so that the actor in between need not import transformers
    checkpoint_folder: StoragePath  # where `Save` writes `checkpoint-N`
    resume_from: StoragePath | None = None
    frees_cache: bool = False  # after each command, because a generator needs the GPU's memory next


@dataclass(frozen=True)
class Train(Command):
    """Make the optimiser steps of one batch. The result is the metrics of each step."""

    batch: ray.ObjectRef  # the whole `Batch`, pickled; by reference, so that the actor in between does not copy it


@dataclass(frozen=True)
class SendWeights(Command):
    """Run a weight transport's sender, and reply with each thing that it yields."""

    sender: Callable[[Any], Iterator[Any]]


@dataclass(frozen=True)
class Save(Command):
    """Copy the learners' part of a checkpoint to host memory, and write it while later commands are carried out."""

    number: int  # counts the saves of these processes


@dataclass(frozen=True)
class Release(Command):
    """Forget a trial that has paused or ended."""


@dataclass(frozen=True)
class Working:
    """A sign of life, before each forward pass."""


@dataclass(frozen=True)
class Sent:
    item: Any


@dataclass(frozen=True)
class Done:
    result: Any = None
    error: RunError | None = None  # the trial has failed and is forgotten, but the learner goes on with the others


@dataclass(frozen=True)
class Written:
    """A rank has written its files for this `Save`, or has failed to."""

    number: int
    error: RunError | None = None


Reply = Working | Sent | Done | Written | RunError
