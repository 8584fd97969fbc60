"""Handles the paths and environment variables that differ under `ray job submit`."""

import json
import os
import re
from pathlib import Path

from actors.errors import InputError, errors_under
from actors.runtime.storage import StoragePath, locate

OUTPUT_ROOT = "GRPO_OUTPUT_ROOT"

_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_WORKING_COPY = re.compile(r"^/.*/runtime_resources/working_dir_files/[^/]+")


def located(name: str | os.PathLike[str]) -> StoragePath:
    """Returns a script's folder or URI. What Ray would delete with the job goes under `GRPO_OUTPUT_ROOT` instead."""
    with errors_under("output_dir", ValueError):
        path, root = locate(name), os.environ.get(OUTPUT_ROOT)
        in_job = in_working_copy(str(path))
        return locate(root) / in_job.lstrip("/") if root and in_job else path


def validate_output_dir(output_dir: StoragePath) -> None:
    if isinstance(output_dir, Path) and in_working_copy(str(output_dir)) is not None:
        raise InputError(
            "output_dir is inside Ray's temporary copy of the job. Give a URI or an absolute path on shared storage, "
            f"or set {OUTPUT_ROOT} to one on the cluster."
        )


def in_working_copy(path: str) -> str | None:
    """Return the part of a path below Ray's copy of a job's folder, whose name changes with every edit, or None."""
    found = _WORKING_COPY.match(path)
    return path[found.end() :] if found else None


def in_working_folder(path: str) -> str:
    """Map a path inside Ray's copy of a job's folder to the same file under the working folder."""
    rest = in_working_copy(path)
    return path if rest is None else f"{Path.cwd()}{rest}"


def users_variable(name: str) -> str:
    """Return an environment variable as the user set it. A job's driver also inherits those that Ray set itself."""
    if _JOB_CONFIG not in os.environ:
        return os.environ.get(name, "")
    return json.loads(os.environ[_JOB_CONFIG]).get("runtime_env", {}).get("env_vars", {}).get(name, "")
