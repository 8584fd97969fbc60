"""The user's code as it was when the run started. A worker that starts later must not read a later edit."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType

from actors.runtime.driver_files import DriverFiles

_sources: dict[str, bytes] = {}  # by real path


@dataclass(frozen=True)
class CodeSnapshot:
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


class Loader(SourceFileLoader):
    """Loads a module from the installed snapshot if the module is in it, and otherwise from its file."""

    def get_code(self, fullname: str) -> CodeType | None:
        source = _sources.get(os.path.realpath(self.path))
        return super().get_code(fullname) if source is None else compile(source, self.path, "exec", dont_inherit=True)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and spec.origin.endswith(".py") and os.path.realpath(spec.origin) in _sources:
            spec.loader = Loader(name, spec.origin)
        return spec
