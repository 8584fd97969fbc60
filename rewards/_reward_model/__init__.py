"""A reward from a trained sequence classifier, or the mean of several.

classifier  loads and runs one model
chat        writes messages as the text that it reads
"""

import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

from .._failure import Failed, Unavailable
from .._text import Completion
from .._traits import Traits

if TYPE_CHECKING:
    from .classifier import Classifier

Label = str | int | None
TooLong = Literal["fail", "keep_end", "keep_start"]

_LOADING = threading.Lock()


@Traits(model="model", not_swept=("device",), costly=True)
def reward_model(
    prompts: Sequence[Completion],
    completions: Sequence[Completion],
    *,
    model: str | list[str],
    label: Label | list[Label] = None,
    sigmoid: bool = False,
    too_long: TooLong = "fail",
    max_tokens: int | None = None,
    add_special_tokens: bool | None = None,
    batch_size: int = 8,
    device: str = "cpu",
    dtype: Literal["float32", "bfloat16", "float16", "auto"] = "float32",
    trust_remote_code: bool = False,
    **columns: Any,
) -> list[float]:
    """The logit that `model` gives to prompt and completion, as in TRL; for a list of models, the mean.

    A model with several outputs needs `label`. With `sigmoid`, each model's score is a probability. Text that does
    not fit a model is a failure, unless `too_long` says which end to keep.
    """
    _validate_sizes(too_long, max_tokens, batch_size)
    scores_by_model = []
    for name, wanted in _models_and_labels(model, label):
        with _LOADING:
            classifier = _load(name, device, dtype, trust_remote_code)
        index = _label_index(name, classifier.config, wanted)
        limit = min(classifier.context, max_tokens or classifier.context)
        pairs = zip(prompts, completions, strict=True)
        rows = [classifier.encode(*pair, add_special_tokens, limit, too_long) for pair in pairs]
        logits = classifier.logits([row for row in rows if not isinstance(row, Failed)], batch_size)  # (rows, labels)
        if sigmoid:
            exclusive = logits.shape[1] > 1 and classifier.config.problem_type in (None, "single_label_classification")
            logits = logits.softmax(dim=1) if exclusive else logits.sigmoid()
        values = iter(logits[:, index].tolist())
        scores_by_model.append([row if isinstance(row, Failed) else next(values) for row in rows])
    return [_mean(scores) for scores in zip(*scores_by_model, strict=True)]


def _mean(scores: Sequence[float]) -> float:
    """Average the models' scores. One failure fails the completion, because fewer models would shift the scale."""
    return next((score for score in scores if isinstance(score, Failed)), sum(scores) / len(scores))


def _validate_sizes(too_long: str, max_tokens: int | None, batch_size: int) -> None:
    if too_long not in get_args(TooLong):
        raise ValueError(f"too_long must be one of {', '.join(get_args(TooLong))}")
    if batch_size < 1 or (max_tokens is not None and max_tokens < 1):
        raise ValueError("batch_size and max_tokens must be at least 1")


def _models_and_labels(model: str | list[str], label: Label | list[Label]) -> list[tuple[str, Label]]:
    names = [str(name) for name in (model if isinstance(model, list | tuple) else [model]) if name]
    labels = label if isinstance(label, list) else [label] * len(names)
    if not names:
        raise ValueError("give the reward model's Hub id or folder, or a list of them, in args.model")
    if len(labels) != len(names):
        raise ValueError(f"there are {len(names)} models and {len(labels)} labels; give one label, or one for each")
    return list(zip(names, labels, strict=True))


def _label_index(name: str, config: Any, label: Label) -> int:
    labels = [config.id2label[index] for index in range(config.num_labels)]
    if label is None and len(labels) == 1:
        return 0
    if label in labels:
        return labels.index(label)
    if isinstance(label, int) and 0 <= label < len(labels):
        return label
    problem = f"has {len(labels)} outputs" if label is None else f"has no label {label!r}"
    raise ValueError(f"{name!r} {problem}; set args.label to the name or index of the one to reward, among {labels}")


@functools.cache
def _load(name: str, device: str, dtype: str, trust_remote_code: bool) -> "Classifier":
    from .classifier import Classifier

    try:
        return Classifier(name, device, dtype, trust_remote_code)
    except Exception as error:
        raise Unavailable(f"cannot load the reward model {name!r} on {device!r}: {error}") from error


def _check(columns: list[str], **args: Any) -> None:
    """Validate the options and each model's config before a run, without loading any weights."""
    import torch

    from .classifier import describe

    options = (reward_model.__kwdefaults__ or {}) | args
    _validate_sizes(options["too_long"], options["max_tokens"], options["batch_size"])
    try:
        torch.device(options["device"])
    except RuntimeError as error:
        raise ValueError(f"{options['device']!r} is not a device; set args.device to cpu, cuda or cuda:N") from error
    for name, label in _models_and_labels(options.get("model", []), options["label"]):
        config, _ = describe(name, options["trust_remote_code"])
        _label_index(name, config, label)


reward_model.check = _check  # type: ignore[attr-defined]
reward_model.warm_up = functools.partial(reward_model, [], [])  # type: ignore[attr-defined]
