"""GRPO fine-tuning on Ray. `train` is the whole public interface of this package."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.names import refuse_name_clash

__all__ = ["train"]


def train(config: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Path | str:
    """Train, or resume the run in `output_dir`, and return the run folder: a Path, or a URI as text.

    `config` is a YAML file or a mapping with the same keys, in which rewards may be callables and data may be
    datasets or lists of rows. `overrides` are `section.key=value` strings. Bad input raises ValueError before any
    model loads, and a failed run raises RuntimeError.
    """
    refuse_name_clash()
    # Imported here so that `grpo --help` does not wait for Ray and torch.
    from pipeline.config_file import load_config
    from pipeline.progress import notices

    with notices():
        loaded = load_config(config, overrides)
        from pipeline.run import run

        folder = run(loaded)
    return folder if isinstance(folder, Path) else str(folder)
