"""Reads the rewards' source, to find the user's files that they need and the secrets that are written in those."""

import ast
import functools
import hashlib
import inspect
import itertools
import os
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from actors.masking import is_secret, masked, remember_secrets, shaped_secrets
from actors.runtime.storage import StoragePath
from actors.scoring.built_ins import as_scored
from actors.scoring.config import RewardConfig
from actors.scoring.loading import InScript, comes_from_library, traits, without_partials
from pipeline.name_clash import is_checkout

Copies = Mapping[str, tuple[str, bytes]]  # each file's name in the run folder and its contents, by its path

_OWN_ROOT = Path(__file__).resolve().parents[2]
_MAX_FILES, _MAX_BYTES = 1000, 10**8  # for each folder or file that a source names
_MAX_SECRET_FILE_BYTES = 2**14
_ASSIGNMENT = re.compile(r"""([\w-]{1,80})["']?[ \t]*[:=][ \t]*["']?(\w[^\s"',]{5,})""")


def sources(rewards: Sequence[RewardConfig], search_path: Sequence[str]) -> list[Path]:
    """Return each reward's file, and the files that it imports from its own folder or from `search_path`."""
    folders = [Path(folder) for folder in search_path]
    pending = [file for reward in map(as_scored, rewards) for file in _own_files(reward.fn, folders)]
    found: set[Path] = set()
    followed: set[Path] = set()  # Each file of a package imports that package, which need be listed only once.
    while pending:
        file = pending.pop()
        if file not in found:
            found.add(file)
            modules = {_module(name, [file.parent, *folders]) for name in _imported_modules(file)}
            for module in filter(None, modules - followed):
                followed.add(module)
                pending += _module_files(module)
    return sorted(found)


def named_data(source_files: Sequence[Path], working_folder: Path) -> list[Path]:
    """Return the files that the sources name in quotes, relative to themselves or to the working folder.

    The script that started the run is skipped, because it also names its models, data and output.
    """
    found: set[Path] = set()
    for file in set(source_files) - set(_script()):
        texts = quoted_texts(file)
        for text in (text for text in texts if text.strip("./ ") and not text.startswith("/") and text.isprintable()):
            for path in (Path(os.path.abspath(folder / text)) for folder in {file.parent, working_folder}):
                inside = [path] if os.path.isfile(path) else list(itertools.islice(_files_in(path), _MAX_FILES + 1))
                if len(inside) <= _MAX_FILES and sum(map(os.path.getsize, inside)) <= _MAX_BYTES:
                    found.update(inside)
    return sorted(found)


def option_files(rewards: Sequence[RewardConfig]) -> list[Path]:
    """Return the files that the options of built-in rewards name, such as a rubric or a schema."""
    named = [reward.args.get(option) for reward in map(as_scored, rewards) for option in traits(reward.fn).files]
    return [Path(name).absolute() for name in named if isinstance(name, str)]


def files_to_keep(rewards: Sequence[RewardConfig], search_path: Sequence[str]) -> Copies:
    """Return the files for the run folder to copy. Data files are left out, as a secret in them could be missed."""
    return {path: file for path, file in _scoring_files(rewards, search_path).items() if not holds_secret(*file)}


def files_with_secrets(rewards: Sequence[RewardConfig], search_path: Sequence[str]) -> list[str]:
    return [path for path, file in _scoring_files(rewards, search_path).items() if holds_secret(*file)]


def files_left_out(rewards: Sequence[RewardConfig], search_path: Sequence[str]) -> list[str]:
    """Return the files that the rewards need and the run folder does not keep, with at most ten data files."""
    code = sources([reward for reward in rewards if isinstance(as_scored(reward).fn, str)], search_path)
    data = [str(file) for file in named_data(code, Path.cwd()) if file.suffix != ".py"]
    return [path for path in files_with_secrets(rewards, search_path) if path.startswith("/")] + data[:10]


def remember_secrets_of(rewards: Sequence[RewardConfig], source_files: Sequence[Path]) -> None:
    """Register for masking the secrets in the sources, in the small files that they name, and in reward objects."""
    named = {
        Path(folder, os.path.expanduser(text))
        for file in source_files
        for text in filter(str.isprintable, quoted_texts(file))
        for folder in (file.parent, Path.cwd())
    }
    small = [file for file in named if os.path.isfile(file) and 0 < os.path.getsize(file) <= _MAX_SECRET_FILE_BYTES]
    for file in (*source_files, *_script(), *small):
        with suppress(OSError):
            remember_secrets({"secrets": list(secrets_in(file.name, file.read_bytes()))})
    for fn in (reward.fn for reward in map(as_scored, rewards)):
        fn = fn.function if isinstance(fn, InScript) else fn
        attributes = fn.keywords if isinstance(fn, functools.partial) else getattr(fn, "__dict__", {})
        remember_secrets({name: value for name, value in attributes.items() if isinstance(value, str)})


def reward_digests(rewards: Sequence[RewardConfig], search_path: Sequence[str]) -> dict[str, str]:
    """Hash the rewards' code, rubrics and schemas, under names that stay the same when the project moves."""
    files = _scoring_files(rewards, search_path).values()
    return {name.removeprefix("reward_files/"): _digest(name, data) for name, data in files}


def recorded_digests(run_folder: StoragePath, saved: dict[str, Any]) -> dict[str, str]:
    """Return the digests of the files that a run last used. `saved` is its `config.yaml`."""
    if "digests" in saved["run"]:
        return dict(saved["run"]["digests"])
    copies = [name for name in copy_names(saved) if (run_folder / name).is_file()]
    return {name.removeprefix("reward_files/"): _digest(name, (run_folder / name).read_bytes()) for name in copies}


def copy_names(saved: dict[str, Any]) -> list[str]:
    """Return the paths of the reward files' copies in the run folder whose `config.yaml` is `saved`."""
    names = {*saved["run"].get("files", {}).values(), *(f"reward_files/{n}" for n in saved["run"].get("digests", {}))}
    return sorted(name for name in names if name.startswith("reward_files/") and ".." not in Path(name).parts)


def edited_files(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Return the files whose digest changed. A file that comes or goes shows up as an edit to another file."""

    def old_digests(name: str) -> list[str]:
        """Match names by their ends, because they start at the files' common folder, which a new file can change."""
        alike = [key for key in old if key.endswith(f"/{name}") or name.endswith(f"/{key}")]
        return [old[name]] if name in old else [old[key] for key in alike if key not in new]

    return [name for name, digest in new.items() if digest not in (old_digests(name) or [digest])]


def quoted_texts(file: Path) -> set[str]:
    nodes = _nodes(file.read_bytes())
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def module_of(fn: Any) -> str:
    """Return the module of a reward function, or its file if it is given as `file.py:name`."""
    if isinstance(fn, str):
        return fn.rpartition(":" if ":" in fn else ".")[0]
    return str(getattr(_unwrapped(fn), "__module__", ""))


def _scoring_files(rewards: Sequence[RewardConfig], search_path: Sequence[str]) -> Copies:
    """Return all that defines the scores. For a reward given as an object, that is the text of its definition."""
    by_name = [reward for reward in rewards if isinstance(as_scored(reward).fn, str)]
    files = [*sources(by_name, search_path), *option_files(rewards)]
    root = os.path.commonpath([file.parent for file in files] or [Path("/")])
    found = {str(file): (f"reward_files/{file.relative_to(root)}", file.read_bytes()) for file in files}
    for reward in map(as_scored, rewards):
        fn = _unwrapped(reward.fn)
        if callable(fn) and not comes_from_library(fn) and getattr(fn, "__name__", "") != "<lambda>":
            with suppress(OSError, TypeError):  # It was typed interactively, or is not written in Python.
                source = textwrap.dedent(inspect.getsource(fn if hasattr(fn, "__qualname__") else type(fn)))
                found[f"<{reward.name}>"] = (f"reward_files/callables/{reward.name}.py", source.encode())
    return found


def _digest(name: str, data: bytes) -> str:
    """Hash a file so that neither a changed secret nor another system's line ends count as an edit."""
    for secret in sorted(secrets_in(name, data), key=len, reverse=True):
        data = data.replace(secret.encode(errors="replace"), b"")
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _unwrapped(fn: Any) -> Any:
    return without_partials(fn.function if isinstance(fn, InScript) else fn)


def _own_files(fn: Any, folders: list[Path]) -> list[Path]:
    module = module_of(fn)
    if isinstance(fn, InScript):  # It stays in the script's process, so no file has to travel.
        return []
    if module.endswith(".py") and isinstance(fn, str):
        return [Path(module)]
    if module == "__main__":
        return _script()
    return _module_files(found) if (found := _module(module, folders)) else []


def _script() -> list[Path]:
    name = getattr(sys.modules["__main__"], "__file__", "")
    return [Path(name).absolute()] if os.path.isfile(name) else []


def _module(name: str, folders: list[Path]) -> Path | None:
    """Return the user's file or top-level package for a module."""
    top = name.partition(".")[0]
    for folder in folders if top else ():
        if _is_ours(top, folder):
            continue
        if (folder / f"{top}.py").is_file():
            return folder / f"{top}.py"
        is_package = (folder / top / "__init__.py").is_file()
        if is_package or ((folder / top).is_dir() and top not in sys.stdlib_module_names and not _is_installed(top)):
            return folder / top
    return None


def _is_ours(package: str, folder: Path) -> bool:
    """A checkout need not be the installed copy. Its `rewards` then counts as the user's, who may have added to it."""
    if package == "rewards":
        return folder.resolve() == _OWN_ROOT
    return package in ("actors", "pipeline", "tune") and is_checkout(folder)


def _module_files(module: Path) -> list[Path]:
    """A package is taken whole, which covers its relative imports."""
    return [file for file in _files_in(module) if file.suffix == ".py"] if module.is_dir() else [module]


def _is_installed(name: str) -> bool:
    return any(os.path.isfile(f"{folder}/{name}/__init__.py") for folder in sys.path if folder)


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        if "metrics.jsonl" in names:  # This is a run folder, whose files come and go.
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        yield from (Path(parent, name) for name in names if os.path.isfile(Path(parent, name)))


def _imported_modules(file: Path) -> Iterator[str]:
    for node in _nodes(file.read_bytes()):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _nodes(source: bytes) -> list[ast.AST]:
    with suppress(SyntaxError, ValueError):
        return list(ast.walk(ast.parse(source)))
    return []


def secrets_in(name: str, data: bytes) -> set[str]:
    """Return the texts in a file that look like secrets, by their shape or by the name that they are assigned to."""
    text = data.decode(errors="replace")
    if name.endswith(".py"):
        named = list(_named_constants(data))
    else:  # The file may be .env, JSON or YAML. Plain words are skipped, because they follow "secret:" in prose too.
        named = [(label, value) for label, value in _ASSIGNMENT.findall(text) if not value.rstrip(".").isalpha()]
        if len(text.split()) == 1:  # The file's name describes its only word, as in key.txt.
            named.append((Path(name).stem, text.strip()))
    return {value for label, value in named if is_secret(label, value)} | shaped_secrets(text)


def holds_secret(name: str, data: bytes) -> bool:
    """Whether a file holds text that looks like a secret, or a secret that is already known from elsewhere."""
    text = data.decode(errors="replace")
    return bool(secrets_in(name, data)) or masked(text) != text


def _named_constants(source: bytes) -> Iterator[tuple[str, str]]:
    for node in _nodes(source):
        for name, value in _bindings(node):
            yield from ((_name(name), text) for text in _texts(value))


def _bindings(node: ast.AST) -> list[tuple[ast.AST | None, ast.AST | None]]:
    """Return the pairs of name and value in an assignment, a call, a dict or a function's defaults."""
    match node:
        case ast.Assign(targets, value):
            return [(target, value) for target in targets]
        case ast.AnnAssign(target, _, value):
            return [(target, value)]
        case ast.keyword():
            return [(node, node.value)]
        case ast.Dict(keys, values):
            return list(zip(keys, values, strict=True))
        case ast.arguments():
            positional = zip(reversed([*node.posonlyargs, *node.args]), reversed(node.defaults), strict=False)
            return [*positional, *zip(node.kwonlyargs, node.kw_defaults, strict=True)]
        case ast.Call(function, [name, default]) if _name(function) in ("get", "getenv", "setdefault"):
            return [(name, default)]
    return []


def _name(node: ast.AST | None) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.arg(name) | ast.keyword(str(name)) | ast.Constant(str(name)):
            return name
        case ast.Subscript(_, key):
            return _name(key)
    return ""


def _texts(node: ast.AST | None) -> list[str]:
    match node:
        case ast.Constant(str(text)):
            return [text]
        case ast.List(items) | ast.Tuple(items) | ast.BoolOp(_, items):
            return [text for item in items for text in _texts(item)]
    return []
