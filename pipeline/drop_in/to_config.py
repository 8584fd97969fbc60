"""From what a script gave its trainer to a config."""

import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from actors.errors import InputError, PromptLimitError
from pipeline.config.load import load_config
from pipeline.config.schema import Config
from pipeline.drop_in.callbacks import reports_to_wandb
from pipeline.drop_in.options import Pace, evaluation_options, pace_of, trl_section
from pipeline.drop_in.own_rewards import kept_in_script

log = logging.getLogger("grpo")

T = TypeVar("T")

_MEDIA = ("image", "images", "video", "videos", "audio")


@dataclass(frozen=True)
class Script:
    args: Any
    rewards: list[dict[str, Any]]
    train: Any
    held_out: Any
    state_for: Callable[[Any], Any] | None = None  # gives the `trainer_state` for a call to one of its own rewards

    def __post_init__(self) -> None:
        for name, rows in (("train_dataset", self.train), ("eval_dataset", self.held_out)):
            if isinstance(rows, str | Mapping):
                raise InputError(
                    f"{name} should be one dataset, not a {type(rows).__name__}. Pick a split, as in data['train']; "
                    "only evaluate() takes several."
                )
            if media := [column for column in getattr(rows, "column_names", None) or () if column in _MEDIA]:
                raise InputError(f"{name} has the column {media[0]!r}, and training here is text-only. Remove it.")

    @property
    def output_dir(self) -> Path:
        if "://" in str(self.args.output_dir):
            raise InputError("output_dir should be a folder here. For a URI, use pipeline.train or `grpo train`.")
        return Path(self.args.output_dir).expanduser().resolve()

    def pace(self) -> Pace:
        return pace_of(self.args, len(self.train) if isinstance(self.train, Sized) else None)

    def with_rows(self) -> "Script":
        """A stream is read as far as the run will need it."""
        train, held_out = self.train, self.held_out
        if not isinstance(train, Sized):
            pace = self.pace()
            needed = math.ceil(pace.max_steps / self.args.num_iterations) * pace.prompts_per_step
            train = list(itertools.islice(train, needed))
        return replace(self, train=train, held_out=held_out if isinstance(held_out, Sized | None) else list(held_out))

    def config(self, model: Mapping[str, Any]) -> Config:
        """`model` is what `UserModel` says of it."""
        args, pace = self.args, self.pace()
        trl = trl_section(args, pace)
        trl["report_to"] = "wandb" if reports_to_wandb(args) else "none"
        trl["model_init_kwargs"] = dict(model["model_init_kwargs"])
        if args.trust_remote_code:
            trl["model_init_kwargs"]["trust_remote_code"] = True
        data = {"train": {"path": self.train if isinstance(self.train, Sized) else []}}
        if self.held_out is not None:
            data["eval"] = {"path": self.held_out if isinstance(self.held_out, Sized) else []}
            trl |= evaluation_options(args, pace)
        values = {"model": model["model"], "lora": model["lora"], "output_dir": self.output_dir, "data": data}
        values |= {"rewards": self.rewards, "trl": trl, "rollout": {"completions_per_step": pace.completions_per_step}}
        overrides = getattr(args, "overrides", None) or ()
        return kept_in_script(load_config(values, overrides), overrides, self.state_for)


def with_fitting_prompts(use: Callable[[Config], T], config: Config) -> T:
    """Older TRL cut prompts to `max_prompt_length`, so a script may have a limit that none of its prompts meets."""
    try:
        return use(config)
    except PromptLimitError:
        log.warning("Every prompt is longer than max_prompt_length. None is ever cut, so all are kept whole.")
    return use(config.model_copy(update={"data": config.data.model_copy(update={"max_prompt_tokens": None})}))
