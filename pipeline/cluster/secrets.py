"""The secrets and model folders that actors need from the driver. They travel as arguments."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import ray

from actors.model.loading import ModelSource
from actors.runtime.driver_files import DriverFiles, FileBundle, this_node

STORAGE_KEYS = r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|REGION|DEFAULT_REGION|ENDPOINT_URL(_S3)?)"


def keys(*patterns: str) -> dict[str, str]:
    """The driver's variables that match, and its Hub token wherever that is kept."""
    from huggingface_hub import get_token

    found = {name: value for name, value in os.environ.items() if any(re.fullmatch(p, name) for p in patterns)}
    token = get_token()
    return found | ({"HF_TOKEN": token} if token else {})


def model_bundles(names: Iterable[object]) -> tuple[FileBundle, ...]:
    folders = {Path(name) for name in names if isinstance(name, str) and name.startswith("/")}
    return tuple(FileBundle.of_model(folder) for folder in sorted(folders) if folder.is_dir())


def with_driver_files(source: ModelSource, *key_patterns: str) -> ModelSource:
    node = this_node() if ray.is_initialized() else None
    files = DriverFiles(node, keys(*key_patterns), model_bundles([source.base, source.adapter]))
    return replace(source, driver_files=files)
