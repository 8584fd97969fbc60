"""A user's file that has the name of one of these packages."""

import importlib.util
import sys
from pathlib import Path


class NameClashError(ValueError):
    """Bad input that cannot be an `InputError`, because that class is what fails to import."""


def refuse_name_clash(*more_folders: Path) -> None:
    """Workers import `actors` by name, with the working folder and the script's folder first on their path.

    They never import `pipeline` or `tune`, and they find the built-in rewards by location.
    """
    folders = (Path.cwd(), Path(sys.argv[0]).parent, *more_folders)
    found = [folder / name for folder in folders for name in ("actors.py", "actors/__init__.py")]
    spec = importlib.util.find_spec("actors")
    if spec:
        found += map(Path, spec.submodule_search_locations or [str(spec.origin)])
    for path in found:
        package = path.parent if path.name == "__init__.py" else path
        # A checkout of ray-grpo is no clash, even where the command comes from an installed copy.
        if path.exists() and not (package / "generation" / "fleet.py").exists():
            raise NameClashError(f"{path.resolve()} hides ray-grpo's own package 'actors'. Rename it.")
