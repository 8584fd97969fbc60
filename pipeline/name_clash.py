"""Detects a user's file that hides the package `actors` from Ray's workers."""

import importlib.util
import sys
from pathlib import Path


class NameClashError(ValueError):
    """Bad input that cannot be an `InputError`, because the clash is what keeps that class from being imported."""


def is_checkout(folder: Path) -> bool:
    """Whether the folder holds ray-grpo's own packages."""
    return (folder / "actors/generation/router.py").exists()


def validate_package_names(*more_folders: Path) -> None:
    """Workers import `actors` by name, with the working folder and the script's folder first on their path.

    No worker imports `pipeline`, and the built-in rewards are found by location, so those names are free.
    """
    folders = (Path.cwd(), Path(sys.argv[0]).parent, *more_folders)
    candidates = [folder / name for folder in folders for name in ("actors.py", "actors/__init__.py")]
    spec = importlib.util.find_spec("actors")
    if spec:
        candidates += map(Path, spec.submodule_search_locations or [str(spec.origin)])
    for path in candidates:
        folder = path.parent if path.name == "__init__.py" else path
        # A checkout of ray-grpo is no clash, even where the command comes from an installed copy.
        if path.exists() and not is_checkout(folder.parent):
            raise NameClashError(f"{path.resolve()} hides ray-grpo's own package 'actors'. Rename it.")
