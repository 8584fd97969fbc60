"""`sweep.json`, which holds a sweep's definition and its list of trials. Their results are in `outcomes/`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from actors.errors import InputError
from actors.masking import MASK, masked_values
from actors.runtime.storage import StoragePath
from actors.scoring.config import RewardConfig
from pipeline.cluster.judge_storage import SWEEP_FILE
from pipeline.inputs.prompt_sets import Prompts
from pipeline.run_folder.checkpoint_files import check_version
from tune.definition.metric import Metric
from tune.definition.space import Choice, Point, Space

FORMAT_VERSION = 1

Status = Literal["pending", "running", "interrupted", "paused", "completed", "stopped", "diverged", "failed"]

_REQUIRED = ("id", "space", "metric", "mode", "data_hashes", "config")
_OPTIONAL: dict[str, Any] = {
    **{"digest_version": 1, "reward_digests": None, "model_identity": {}, "on_training_prompts": False},
    **{"completions": None, "seconds": 0, "gpu_seconds": 0, "outdated_trials": []},
}


@dataclass
class TrialRecord:
    name: str
    values: Point
    seed: int | None = None  # set only for a repeat
    repeats: str | None = None  # the name of the leader that this trial repeats
    status: Status = "pending"
    error: str = ""
    max_steps: int | None = None  # of the sweep's base config, when the trial began
    replaced_by: str | None = None  # the trial that trains the same values anew

    @property
    def has_failed(self) -> bool:
        return self.status in ("diverged", "failed")

    @property
    def has_ended(self) -> bool:
        return self.has_failed or self.status in ("completed", "stopped")

    @property
    def is_under_way(self) -> bool:
        """Whether its run folder may hold more than `outcomes/` does."""
        return self.status in ("running", "interrupted")

    @property
    def masked_values(self) -> Point:
        return dict(masked_values(self.values))


@dataclass(frozen=True)
class SweepSummary:
    """What ranking the trials and writing the report take. The sweep folder alone can supply it."""

    folder: StoragePath
    model: str
    space: Space
    metric: Metric
    rewards: Sequence[RewardConfig]
    total: int  # the completions of a whole run
    is_on_training_prompts: bool
    held_out: Prompts = field(default_factory=Prompts)  # empty if the data has not been read


def read_sweep_file(folder: StoragePath) -> dict[str, Any]:
    """Returns the content, with a `TrialRecord` for each trial, or nothing if there is no such file."""
    file = folder / SWEEP_FILE
    try:
        saved = _OPTIONAL | json.loads(file.read_bytes())
        check_version(saved["format_version"], file, FORMAT_VERSION)
        trials = {key: [TrialRecord(**record) for record in saved[key]] for key in ("trials", "outdated_trials")}
        return {key: saved[key] for key in (*_REQUIRED, *_OPTIONAL)} | trials
    except FileNotFoundError:
        return {}
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file} is damaged. Restore it, or choose another output_dir.") from None


def value_in(space: Space, key: str, stored: Any) -> Any:
    """Returns a trial's value. One that holds a secret is stored as its index in the space's list."""
    dimension = space.dimensions[key]
    if isinstance(dimension, Choice) and isinstance(stored, dict) and MASK in stored:
        return dimension.values[stored[MASK]]
    return stored
