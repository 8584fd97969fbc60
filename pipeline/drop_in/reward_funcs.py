"""From TRL's `reward_funcs` to the `rewards` section of a config."""

import logging
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedModel

from actors.errors import InputError
from pipeline.drop_in.snapshots import location, snapshot

log = logging.getLogger("grpo")


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def weights_of(args: Any, given_to_trainer: Any, count: int) -> list[float]:
    in_args, given = (
        None if weights is None else [float(weight) for weight in weights]
        for weights in (args.reward_weights, given_to_trainer)
    )
    if given is not None:
        if in_args not in (None, given):
            raise InputError("reward_weights is given to both GRPOConfig and GRPOTrainer, and differs. Remove one.")
        log.warning("reward_weights, given to the trainer, is read as GRPOConfig's reward_weights.")
    weights = next(weights for weights in (given, in_args, [1.0] * count) if weights is not None)
    if len(weights) != count:
        raise InputError(f"reward_weights has {len(weights)} numbers for {count} reward_funcs. Give one for each.")
    return weights


def reward_entries(funcs: list[Any], tokenizers: list[Any], folder: Path, remote_code: bool) -> list[dict[str, Any]]:
    """Reward models that are in memory, or have a tokenizer there, are saved in `folder`."""
    if not funcs:
        raise InputError("reward_funcs is empty. Give a function, a reward model's name, or a list of them.")
    if tokenizers and len(tokenizers) != len(funcs):
        raise InputError(
            f"reward_processing_classes has {len(tokenizers)} entries for {len(funcs)} reward_funcs. Give one for "
            "each, with None for a function."
        )
    entries: list[dict[str, Any]] = []
    for func, tokenizer in zip(funcs, tokenizers or [None] * len(funcs), strict=True):
        if not isinstance(func, str | Path | PreTrainedModel):
            entries.append({"fn": func})
            continue
        source = func.name_or_path if isinstance(func, PreTrainedModel) else str(func)
        name = Path(source).name or "reward_model"
        name += f"_{len(entries) + 1}" if any(entry.get("name") == name for entry in entries) else ""
        in_memory = tokenizer is not None or isinstance(func, PreTrainedModel)
        model = _saved(func, source, tokenizer, folder, remote_code) if in_memory else location(source)
        entries.append({"fn": "reward_model", "name": name, "args": {"model": model, "trust_remote_code": remote_code}})
    return entries


def _saved(model: Any, source: str, tokenizer: Any, folder: Path, remote_code: bool) -> str:
    from transformers import AutoModelForSequenceClassification

    try:
        if tokenizer is None:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=remote_code)
        if not isinstance(model, PreTrainedModel):
            model, loading = AutoModelForSequenceClassification.from_pretrained(
                source, trust_remote_code=remote_code, output_loading_info=True
            )
            if loading["missing_keys"]:
                raise ValueError("it is no trained sequence classifier")
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot load the reward model {source!r} or its tokenizer ({error}). Check the name, or give the "
            "tokenizer in reward_processing_classes."
        ) from None
    return snapshot(folder, model.save_pretrained, tokenizer.save_pretrained)
