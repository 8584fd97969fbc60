"""Turning a reward's `fn` into a callable, from the user's code as it was when the run started."""

import functools
import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from actors.errors import InputError, suggest
from actors.runtime.driver_files import DriverFiles

if TYPE_CHECKING:
    from rewards._traits import Traits

USER_FILE = "_reward_file_"  # how the name of a module begins that was loaded by its path
_sources: dict[str, bytes] = {}  # by real path


class InScript:
    """Stands in a config for a reward, a tool or an environment that stays in the script's process.

    Other processes get only its name, so `function` need not be picklable. `state_for` gets each request before the
    function does, and returns the `trainer_state` for that call.
    """

    def __init__(self, name: str, function: Any = None, state_for: Callable[[Any], Any] | None = None) -> None:
        self.__name__, self.function, self.state_for = name, function, state_for
        self.before_training: Callable[[], None] | None = None  # called before a tool's calls in a training batch
        self.seconds = 0.0  # the time that it has spent on training batches

    def __reduce__(self) -> tuple[Any, ...]:
        return InScript, (self.__name__,)

    def __call__(self, **keywords: Any) -> Any:
        raise RuntimeError(f"{self.__name__} can only be called in the script's process")


@functools.cache
def library() -> ModuleType:
    """The package of built-in rewards, loaded by its path because the name `rewards` may be a user's own file."""
    return _execute("_grpo_rewards", Path(__file__).parents[2] / "rewards" / "__init__.py")


def is_built_in(fn: Any) -> bool:
    return isinstance(fn, str) and fn in library().__all__


def traits(fn: Any) -> "Traits":
    """What the built-in of this name declares about itself. Any other reward has the default traits."""
    declared = getattr(getattr(library(), fn), "traits", None) if is_built_in(fn) else None
    return declared or library()._traits.Traits()


def comes_from_library(function: Any) -> bool:
    """Whether the callable is defined in the built-ins' package, under either name that the package can have."""
    return str(getattr(function, "__module__", "")).startswith(("rewards._", f"{library().__name__}._"))


def without_partials(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def load(fn: Any) -> Any:
    """What `fn` names: a built-in, `file.py:name`, `module:name` or `module.name`. A callable is itself."""
    if isinstance(fn, InScript) and fn.function is not None:  # a worker gets no function, and never calls it
        return fn.function
    if not isinstance(fn, str):
        return fn
    if is_built_in(fn):
        return getattr(library(), fn)
    if fn.endswith(".py"):
        raise InputError(f"name the function in that file too, as in '{Path(fn).name}:my_reward'.")
    where, _, name = fn.rpartition(":" if ":" in fn else ".")
    if not where:
        advice = suggest(fn, library().__all__)
        raise InputError(f"there is no such built-in. {advice} To use your own reward, write 'file.py:function'.")
    module = _load_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    if not callable(getattr(module, name, None)):
        callables = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{where} has no callable {name!r}. {suggest(name, callables)}")
    return getattr(module, name)


@contextmanager
def temporary_imports(search_path: Sequence[str]) -> Iterator[None]:
    """Import from `search_path`, then forget the user's files, so that a later run in this process reads its own."""
    path = list(sys.path)
    known = set(sys.modules)
    sys.path[:0] = search_path
    importlib.invalidate_caches()
    try:
        yield
    finally:
        added = [Path(folder) for folder in sys.path if folder not in path]
        sys.path[:] = path
        new = set(sys.modules) - known
        own = {name for name in new if name.startswith(USER_FILE) or _is_module_in(name, added)}
        for name in new:
            if name.partition(".")[0] in own:
                del sys.modules[name]


def _is_module_in(name: str, folders: list[Path]) -> bool:
    return any((folder / f"{name}.py").exists() or (folder / name).is_dir() for folder in folders)


def _load_file(path: Path) -> ModuleType:
    name = f"{USER_FILE}{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    if not path.is_file():
        raise InputError(f"the file {path} does not exist. A path in a config is relative to that config.")
    sys.path.insert(0, str(path.parent))  # so that it can import the files beside it
    if path.stem != "rewards":
        return _execute(name, path)
    # In a user's rewards.py, `from rewards import correctness` can only mean the built-ins.
    shadowed = sys.modules.pop("rewards", None)
    sys.modules["rewards"] = library()
    try:
        return _execute(name, path)
    finally:
        del sys.modules["rewards"]
        if shadowed:
            sys.modules["rewards"] = shadowed


def _execute(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path, loader=_Loader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@dataclass(frozen=True)
class CodeSnapshot:
    """The user's code at the start of the run. A worker that starts later must not read a later edit."""

    sources: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # by the driver's path
    working_folder: str = ""

    def install(self, driver_files: DriverFiles) -> None:
        """Make this process import these sources instead of the files on disk, for as long as it lives."""
        for path, source in self.sources.items():
            _sources[os.path.realpath(driver_files.local_path(path))] = source
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())
        folder = self.working_folder and driver_files.local_folder(self.working_folder)
        if os.path.isdir(folder):
            os.chdir(folder)


class _Loader(SourceFileLoader):
    """Loads a module from the installed snapshot if the module is in it, and otherwise from its file."""

    def get_code(self, fullname: str) -> CodeType | None:
        source = _sources.get(os.path.realpath(self.path))
        return super().get_code(fullname) if source is None else compile(source, self.path, "exec", dont_inherit=True)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and spec.origin.endswith(".py") and os.path.realpath(spec.origin) in _sources:
            spec.loader = _Loader(name, spec.origin)
        return spec
