"""Finding the user's files that the rewards need, by reading their source."""

import ast
import functools
import hashlib
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from actors.scoring.built_ins import as_scored
from actors.scoring.config import RewardConfig
from actors.storage import Place

_OWN_ROOT = Path(__file__).resolve().parents[1]
_OWN_PACKAGES = ("actors", "pipeline", "rewards", "tune")
_TEXT_OPTIONS = {"judge": "rubric_file", "json_format": "schema"}
_MOST_FILES, _MOST_BYTES = 1000, 10**8  # for one name in quotes


def sources(rewards: Sequence[RewardConfig], search_path: Sequence[str]) -> list[Path]:
    """Each reward's file, and what it imports from beside it or from `search_path`, inside functions too."""
    folders = [Path(folder) for folder in search_path]
    waiting = [file for reward in map(as_scored, rewards) for file in _own_files(reward.fn, folders)]
    found: dict[Path, None] = {}
    while waiting:
        if (file := waiting.pop()) not in found:
            found[file] = None
            for node in _nodes(file):
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
                names += [node.module] if isinstance(node, ast.ImportFrom) and node.module and not node.level else []
                waiting += [each for name in names for each in _module_files(name, [file.parent, *folders])]
    return sorted(found)


def named_data(source_files: Sequence[Path], working_folder: Path) -> list[Path]:
    """Files and folders that the sources name in quotes, relative to themselves or to the working folder.

    The script that started the run names its models, data and output too, so it is not read.
    """
    found: set[Path] = set()
    for file in set(source_files) - set(_script()):
        texts = {node.value for node in _nodes(file) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        for text in (text for text in texts if text.strip("./ ") and not text.startswith("/") and text.isprintable()):
            for path in (Path(os.path.abspath(folder / text)) for folder in {file.parent, working_folder}):
                inside = [path] if os.path.isfile(path) else list(itertools.islice(_files_in(path), _MOST_FILES + 1))
                if len(inside) <= _MOST_FILES and sum(map(os.path.getsize, inside)) <= _MOST_BYTES:
                    found.update(inside)
    return sorted(found)


def option_files(rewards: Sequence[RewardConfig]) -> list[Path]:
    named = [reward.args.get(_TEXT_OPTIONS.get(str(reward.fn), "")) for reward in map(as_scored, rewards)]
    return [Path(name).absolute() for name in named if isinstance(name, str)]


def files_to_keep(rewards: Sequence[RewardConfig], search_path: Sequence[str]) -> dict[str, tuple[str, bytes]]:
    """For the run folder: each one's name there and its contents, by its path. No data files, which may hold keys."""
    by_name = [reward for reward in rewards if isinstance(as_scored(reward).fn, str)]
    files = [*sources(by_name, search_path), *option_files(rewards)]
    root = os.path.commonpath([file.parent for file in files] or [Path("/")])
    return {str(file): (f"reward_files/{file.relative_to(root)}", file.read_bytes()) for file in files}


def reward_digests(rewards: Sequence[RewardConfig], search_path: Sequence[str]) -> dict[str, str]:
    """Of the rewards' code, rubrics and schemas, by a name that stays when the project moves."""
    kept = files_to_keep(rewards, search_path).values()
    return {name.removeprefix("reward_files/"): _digest(data) for name, data in kept}


def recorded_digests(run_folder: Place, saved: dict[str, Any]) -> dict[str, str]:
    """The same for the files that a run last used, given its `config.yaml`."""
    if "digests" in saved["run"]:
        return dict(saved["run"]["digests"])
    copies = [name for name in saved["run"].get("files", {}).values() if (run_folder / name).is_file()]
    return {name.removeprefix("reward_files/"): _digest((run_folder / name).read_bytes()) for name in copies}


def edited_files(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The names of those that both have, with other contents. A file comes or goes only by an edit to another."""
    return [name for name in new if old.get(name, new[name]) != new[name]]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _own_files(fn: Any, folders: list[Path]) -> list[Path]:
    if isinstance(fn, str):
        where = fn.rpartition(":" if ":" in fn else ".")[0]
        return [Path(where)] if where.endswith(".py") else _module_files(where, folders)
    while isinstance(fn, functools.partial):
        fn = fn.func
    module = str(getattr(fn, "__module__", ""))
    return _script() if module == "__main__" else _module_files(module, folders)


def _script() -> list[Path]:
    name = getattr(sys.modules["__main__"], "__file__", "")
    return [Path(name).absolute()] if os.path.isfile(name) else []


def _module_files(name: str, folders: list[Path]) -> list[Path]:
    """A package is taken whole, which covers its relative imports."""
    top = name.partition(".")[0]
    for folder in folders if top else ():
        if top in _OWN_PACKAGES and folder.resolve() == _OWN_ROOT:
            continue
        if (folder / f"{top}.py").is_file():
            return [folder / f"{top}.py"]
        is_package = (folder / top / "__init__.py").is_file()
        if is_package or ((folder / top).is_dir() and top not in sys.stdlib_module_names and not _is_installed(top)):
            return [file for file in _files_in(folder / top) if file.suffix == ".py"]
    return []


def _is_installed(name: str) -> bool:
    return any(os.path.isfile(f"{folder}/{name}/__init__.py") for folder in sys.path if folder)


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        if "metrics.jsonl" in names:  # a run folder, whose files come and go
            folders[:], names = [], []
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        yield from (Path(parent, name) for name in names if os.path.isfile(Path(parent, name)))


def _nodes(file: Path) -> list[ast.AST]:
    with suppress(SyntaxError, ValueError):
        return list(ast.walk(ast.parse(file.read_bytes())))
    return []
