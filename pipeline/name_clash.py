"""A user's file that has the name of one of these packages."""

import importlib.util
import sys
from pathlib import Path


class NameClashError(ValueError):
    """Bad input that cannot be an `InputError`, because that class is what fails to import."""


_TELLTALES = {"actors": "generation/router.py", "pipeline": "coordinator.py"}


def validate_package_names(*more_folders: Path, package: str = "actors") -> None:
    """Workers import `actors` by name, with the working folder and the script's folder first on their path.

    Only a coordinator on a cluster imports `pipeline`, and the built-in rewards are found by location.
    """
    folders = (Path.cwd(), Path(sys.argv[0]).parent, *more_folders)
    found = [folder / name for folder in folders for name in (f"{package}.py", f"{package}/__init__.py")]
    spec = importlib.util.find_spec(package)
    if spec:
        found += map(Path, spec.submodule_search_locations or [str(spec.origin)])
    for path in found:
        folder = path.parent if path.name == "__init__.py" else path
        # A checkout of ray-grpo is no clash, even where the command comes from an installed copy.
        if path.exists() and not (folder / _TELLTALES[package]).exists():
            raise NameClashError(f"{path.resolve()} hides ray-grpo's own package {package!r}. Rename it.")
