"""Records which weights a model's name stood for: a commit on the Hub, or a fingerprint of a folder's files."""

import logging
from collections.abc import Mapping
from pathlib import Path

from actors.errors import InputError, summary
from actors.model.loading import ModelSource
from actors.model.weight_files import ADAPTER_FILES, MODEL_FILES, fingerprint, weight_files

log = logging.getLogger("grpo")

# It has "base", and "adapter" if training starts from an adapter. A value is "ORG/NAME@COMMIT" or "weights:DIGEST".
Identity = Mapping[str, str]

_FOLDER_PREFIX = "weights:"


def commit_of(name: str, revision: str | None, recorded: str | None = None) -> str | None:
    """Return the commit that every actor loads, even if the branch moves meanwhile. A folder has no commit."""
    from transformers.utils.hub import resolve_revision

    if Path(name).is_dir():
        return None
    if recorded and recorded.startswith(f"{name}@"):
        return recorded.removeprefix(f"{name}@")
    # If the Hub does not know the name, loading the model's config fails next and says why.
    return getattr(resolve_revision(name, revision), "resolved", revision)


def identify(source: ModelSource) -> Identity:
    identity = {"base": _identify(source.base, source.revision, MODEL_FILES)}
    if source.adapter:
        identity["adapter"] = _identify(source.adapter, source.adapter_revision, ADAPTER_FILES)
    return identity


def validate_same_weights(recorded: Identity, found: Identity, source: ModelSource, fix: str) -> None:
    """Refuse weights other than the recorded ones. `fix` is the sentence that ends the error message."""
    for part, name in (("base", source.base), ("adapter", source.adapter)):
        before, now = recorded.get(part), found.get(part)
        if not before or not now or before == now:
            continue
        what = "base model" if part == "base" else "adapter"
        if before.startswith(_FOLDER_PREFIX) != now.startswith(_FOLDER_PREFIX):
            message = "The run started from the %s %s. A folder and a Hub commit cannot be compared, so %s is trusted."
            log.warning(message, what, before, name)
        elif before.rpartition("@")[2] != now.rpartition("@")[2]:  # A renamed repository keeps its commits.
            raise InputError(
                f"{name} does not hold the {what} that this run started from: that was {before}, and this is {now}. "
                f"{fix}"
            )


def _identify(name: str, commit: str | None, file_names: tuple[str, ...]) -> str:
    if not Path(name).is_dir():
        return f"{name}@{commit or 'main'}"
    try:
        files = weight_files(Path(name), file_names)
        digest = fingerprint(files)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"the weights in {name} are damaged ({summary(error)}). Copy or download them again."
        ) from None
    if not files:
        raise InputError(f"{name} holds no weights. Give the folder that save_pretrained wrote.")
    return f"{_FOLDER_PREFIX}{digest}"
