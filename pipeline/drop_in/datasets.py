"""Turns a script's `train_dataset` and `eval_dataset` into the sources of a config."""

import logging
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from actors.errors import InputError

log = logging.getLogger("grpo")

_MEDIA = ("image", "images", "video", "videos", "audio")


@dataclass(frozen=True)
class _InOrder:
    """A stream of `datasets` without its `shuffle` method, so that the run reads it in order."""

    stream: Any

    def __iter__(self) -> Iterator[Any]:
        return iter(self.stream)


def validate_datasets(train: Any, held_out: Any) -> None:
    if isinstance(held_out, Mapping) and not held_out:
        raise InputError("eval_dataset is an empty dict. Give it a dataset for each name, or remove it.")
    sets = held_out.values() if isinstance(held_out, Mapping) else [held_out]
    for name, rows in (("train_dataset", train), *(("eval_dataset", each) for each in sets)):
        if isinstance(rows, str | Mapping):
            raise InputError(
                f"{name} has a {type(rows).__name__} where a dataset belongs. Pick a split, as in ['train']."
            )
        media = [column for column in getattr(rows, "column_names", None) or () if column in _MEDIA]
        if media:
            raise InputError(f"{name} has the column {media[0]!r}, and training here is text-only. Remove it.")


def eval_sources(held_out: Any) -> Any:
    """Returns `data.eval`. As in TRL, a dict gives named sets."""
    if isinstance(held_out, Mapping):
        return [{"name": str(name), "path": rows} for name, rows in held_out.items()]
    return {"path": held_out}


def read_whole(held_out: Any) -> Any:
    """Held-out streams become lists, because every evaluation has to see the same prompts."""
    if isinstance(held_out, Mapping):
        return {name: read_whole(rows) for name, rows in held_out.items()}
    return held_out if isinstance(held_out, Sized | None) else list(held_out)


def for_callbacks(train: Any, args: Any) -> Any:
    """A shuffle reads 1,000 rows ahead, which would hold back whatever a callback changes in a script's generator."""
    if (
        isinstance(train, Sized | None)
        or not args.shuffle_dataset
        or getattr(train, "builder_name", None) != "generator"
    ):
        return train
    log.warning(
        "train_dataset is read in its generator's order, so that a callback's change to it reaches the next batch. "
        "To shuffle it, call its shuffle method."
    )
    return _InOrder(train)
