"""Turns a file or a mapping, together with overrides, into a validated `Config`."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from actors.config import Section, UnknownKeyError
from actors.errors import InputError
from actors.runtime.storage import RemotePath, StoragePath, locate
from actors.scoring.loading import traits
from pipeline.config import yaml_text
from pipeline.config.ray_job import in_working_folder
from pipeline.config.schema import Config
from pipeline.config.stored import reopen_stored_config
from pipeline.config.tokenizer import FILE_ENDINGS
from pipeline.config.tools import environment_rewards, key_of
from pipeline.config.trl_options import translate_trl_options
from pipeline.data.config import FROM_ENVIRONMENT, lists_sets
from pipeline.data.read import names_a_file
from pipeline.name_clash import validate_package_names

log = logging.getLogger("grpo")

S = TypeVar("S", bound=Section)

_SECTIONS = [name for name, field in Config.model_fields.items() if isinstance(field.annotation, type(Section))]


@dataclass(frozen=True)
class Draft:
    """A config before validation: its keys as they were written, with paths resolved."""

    values: dict[str, Any]
    folder: Path  # the folder that holds the config

    def with_keys(self, keys: Mapping[str, Any]) -> "Draft":
        """Return a copy with these dotted keys set, such as `trl.beta`."""
        values = _copy(self.values)
        for key, value in keys.items():
            _set(values, key, _copy(value))
        return replace(self, values=values)

    def validated(self, default_output_dir: str = "runs/grpo") -> Config:
        values = _copy(self.values)
        translate_trl_options(values)
        values.setdefault("output_dir", default_output_dir)
        config = parse_section(Config, values)
        config._folder = self.folder
        return config


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    draft, name = read_draft(source, overrides)
    return draft.validated(f"runs/{name}")


def parse_section(kind: type[S], values: Any, *below: str) -> S:
    """Validate one section. `below` is its path in the config, for error messages."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = [_describe_error(each | {"loc": (*below, *each["loc"])}) for each in map(dict, error.errors())]  # type: ignore[misc]
        raise InputError("\n".join(dict.fromkeys(problems))) from None


def read_draft(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str]) -> tuple[Draft, str]:
    """Read a config and apply the overrides. Return the draft and the config's name."""
    if isinstance(source, Mapping):
        path = None
        values = _copy(dict(source))
    else:
        path = _config_file(os.fspath(source))
        values = _copy(yaml_text.read(path))
        if not isinstance(values, dict):
            raise InputError(f"{path} holds no keys. It needs at least model, data.train and rewards.")
    folder = path.parent if isinstance(path, Path) else Path.cwd()
    validate_package_names(folder)
    is_stored = isinstance(values.get("run"), dict) and "format_version" in values["run"]
    if is_stored:
        folder = reopen_stored_config(values, path.parent if path else folder) or folder
        if path and (isinstance(path, RemotePath) or os.path.isdir(str(source))):  # The run folder may have moved.
            values["output_dir"] = str(path.parent) if isinstance(path, Path) else path.parent

    if isinstance(values.get("coordinator"), dict):
        for key in ("labels", "accelerator_type", "timeout_s"):  # Stored configs and best.yaml may have these keys.
            if values["coordinator"].pop(key, None):
                log.warning("coordinator.%s is not needed: the coordinator runs in the driver.", key)

    overridden = [_override(values, override) for override in overrides]
    _expand_shorthand(values)
    _resolve_paths(values, folder, overridden)
    # A stored config has these rewards already, and opening a run folder must not run its code.
    is_new = not is_stored or any(_is_within(key, "environment") for key in overridden)
    if values.get("environment") and is_new and isinstance(values.get("rewards"), list | None):
        listed = values.get("rewards") or []
        values["rewards"] = [*listed, *environment_rewards(values["environment"], listed, [str(folder), os.getcwd()])]
        if not values["rewards"]:
            raise InputError("rewards: there are none, and the environment has no method get_reward. Add either.")
    return Draft(values, folder), Path(path.name).stem if path else "grpo"


def _config_file(name: str) -> StoragePath:
    """Find the config file. A run folder stands for its config.yaml."""
    try:
        path = locate(name) if "://" in name else Path(os.path.expanduser(name)).absolute()
    except ValueError as error:
        raise InputError(f"the config {error}.") from None
    is_folder = path.is_dir() if isinstance(path, Path) else not path.name.endswith((".yaml", ".yml", ".json"))
    return path / "config.yaml" if is_folder else path


def _copy(value: Any) -> Any:
    """Copy the dicts and lists, so that the caller's do not change. Callables and datasets are shared."""
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_copy(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _override(values: dict[str, Any], override: str) -> str:
    """Apply one `section.key=value`, and return its key."""
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise InputError(f"cannot read {override!r}. Write an override as section.key=value, such as trl.beta=0.04.")
    _set(values, key, yaml_text.parse_value(text, key))
    return key


def _set(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key, and expand any shorthand on the way to it."""
    parts = key.split(".")
    node: Any = values
    for depth, part in enumerate(parts):
        index: Any = part
        if isinstance(node, list):
            if not part.isdecimal() or int(part) >= len(node):
                raise InputError(f"{key}: {'.'.join(parts[:depth])} is a list of {len(node)}. Count from 0, as in .0")
            index = int(part)
        if depth == len(parts) - 1:
            node[index] = value
            break
        child = node[index] if isinstance(node, list) else node.get(index)
        long_form = _long_form(parts[: depth + 1])
        if isinstance(child, list) and long_form and not parts[depth + 1].isdecimal() and not lists_sets(child):
            child = {long_form: child}  # a list of files
        if child is not None and not isinstance(child, dict | list):
            if not long_form:
                raise InputError(f"{key}: {'.'.join(parts[: depth + 1])} is a single value, with no keys inside it.")
            child = {long_form: child}
        node[index] = {} if child is None else child
        node = node[index]


def _long_form(parts: list[str]) -> str | None:
    """Return the key that a single value at this place is shorthand for."""
    match parts:
        case ["data", _] | ["stages", _, "data", "train"]:
            return "path"
        case ["data", _, index] | ["stages", _, "data", "train", index] if index.isdecimal():  # one of several sets
            return "path"
        case ["rewards", _] | ["stages", _, "rewards", _]:
            return "fn"
        case ["stages", _, "data"]:
            return "train"
    return None


def _expand_shorthand(values: dict[str, Any]) -> None:
    for section in _SECTIONS:
        if values.get(section) is None:
            values[section] = {}
    for key in ("stages", "tools"):
        if values.get(key) is None:
            values[key] = []
    if not isinstance(values["tools"], list):
        values["tools"] = [values["tools"]]
    if (values["tools"] or values.get("environment")) and type(values["data"]) is dict:
        if values["data"].get("chat") is None:
            values["data"]["chat"] = True
        if values.get("environment") and values["data"].get("train") is None:
            values["data"]["train"] = FROM_ENVIRONMENT
    for prefix, level in _levels(values):
        if isinstance(level.get("rewards"), list):
            level["rewards"] = [entry if type(entry) is dict else {"fn": entry} for entry in level["rewards"]]
        if prefix and level.get("data") is not None and type(level["data"]) is not dict:
            level["data"] = {"train": level["data"]}
        data = level["data"] if type(level.get("data")) is dict else {}
        for key in ("train", "eval"):
            if lists_sets(data.get(key), data.get("prompt_column", "prompt")):
                data[key] = [each if type(each) is dict else {"path": each} for each in data[key]]
            elif isinstance(data.get(key), str | list):
                data[key] = {"path": data[key]}


def _levels(values: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Return the top level and each stage, which can all have `rewards` and `data`, with the prefix of their keys."""
    stages = enumerate(values["stages"] if isinstance(values["stages"], list) else ())
    return [("", values), *((f"stages.{index}.", stage) for index, stage in stages if type(stage) is dict)]


def _resolve_paths(values: dict[str, Any], config_folder: Path, overridden: list[str]) -> None:
    """Paths in the file are relative to it, and paths on the command line to the working folder."""

    def resolve(key: str, name: str, is_path: bool = False) -> str:
        from_command_line = any(_is_within(key, given) for given in overridden)
        if not os.path.exists(name):  # An earlier job may have written this path.
            name = in_working_folder(name)
        path = (Path.cwd() if from_command_line else config_folder) / os.path.expanduser(name)
        is_path = is_path or name.startswith((".", "/", "~")) or name.count("/") > 1 or os.path.exists(path)
        return str(path.resolve()) if name and is_path and "://" not in name else name  # Hub ids and URIs stay.

    def resolve_data(key: str, path: Any) -> Any:
        if isinstance(path, list) and all(isinstance(name, str) for name in path):
            return [resolve_data(f"{key}.{index}", name) for index, name in enumerate(path)]
        return resolve(key, path, names_a_file(path)) if isinstance(path, str) else path

    if isinstance(values.get("model"), str):
        values["model"] = resolve("model", values["model"])
    values["tools"] = [_resolve_code(each, f"tools.{n}", resolve) for n, each in enumerate(values["tools"])]
    if type(named := values.get("environment")) is dict:
        values["environment"] = {name: _resolve_code(each, key_of(name), resolve) for name, each in named.items()}
    elif named:
        values["environment"] = _resolve_code(named, "environment", resolve)
    for key, value in values["tokenizer"].items() if type(values["tokenizer"]) is dict else ():
        if isinstance(value, str) and value.lower().endswith(FILE_ENDINGS.get(key, ())):
            values["tokenizer"][key] = resolve(f"tokenizer.{key}", value, is_path=True)
    for prefix, level in _levels(values):
        for key in ("train", "eval"):
            given = level["data"].get(key) if type(level.get("data")) is dict else None
            sources = {f"{key}.{n}": each for n, each in enumerate(given)} if type(given) is list else {key: given}
            for place, source in sources.items():
                if type(source) is dict and "path" in source:
                    source["path"] = resolve_data(f"{prefix}data.{place}.path", source["path"])
        for index, entry in enumerate(level["rewards"] if isinstance(level.get("rewards"), list) else []):
            _resolve_reward(entry, "fn", f"{prefix}rewards.{index}", resolve)


def _is_within(key: str, given: str) -> bool:
    """Whether an override of `given` covers `key`. `data.train.0` is short for `data.train.path.0`."""
    return any(f"{each}.".startswith(f"{given}.") for each in (key, key.replace(".path.", ".")))


def _resolve_code(source: Any, key: str, resolve: Callable[..., str]) -> Any:
    """Resolve the file in `file.py:name`. A module beside the config counts as a file, as its name may be taken."""
    if not isinstance(source, str) or ":" not in source:
        return source
    where, _, name = source.rpartition(":")
    file = resolve(key, where.removesuffix(".py") + ".py", is_path=True)
    return f"{file}:{name}" if where.endswith(".py") or os.path.exists(file) else source


def _resolve_reward(entry: dict[str, Any], fn_key: str, key: str, resolve: Callable[..., str]) -> None:
    fn, args = entry.get(fn_key), entry.get("args")
    if isinstance(fn, str):
        entry[fn_key] = _resolve_code(fn, f"{key}.{fn_key}", resolve)
    if not isinstance(fn, str) or type(args) is not dict:
        return
    declared = traits(fn)
    if declared.weighting:
        _resolve_reward(args, "reward", f"{key}.args", resolve)
    panel = args[declared.nested] if isinstance(args.get(declared.nested), list) else []
    nested = {f"{key}.args.{declared.nested}.{n}": each for n, each in enumerate(panel) if type(each) is dict}
    for place, options in ({f"{key}.args": args} | nested).items():
        for name, value in options.items():
            is_file = name in (*declared.files, *declared.paths)
            # A model that is served at a URL keeps the name that its server knows it by.
            if is_file or (name == declared.model and not (args | options).get(declared.model_url)):
                listed = value if isinstance(value, list) else [value]
                found = [resolve(f"{place}.{name}", v, is_file) if isinstance(v, str) else v for v in listed]
                options[name] = found if isinstance(value, list) else found[0]


def _describe_error(error: Any) -> str:
    """Reword one of pydantic's errors as a sentence that starts with the dotted key."""
    # pydantic names the branch of a union as if it were a key.
    keys = [str(part) for part in error["loc"] if "[" not in str(part) and not str(part).startswith("constrained-")]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        return f"{'.'.join([*keys, cause.key])}: {cause}"
    if cause:
        problem = str(cause)
    elif error["type"] == "missing":
        problem = "is required. Add it"
    else:
        expected = "should be a section of keys" if error["type"] == "model_type" else error["msg"]
        problem = f"{expected.removeprefix('Input ')}, not {error['input']!r:.80}"
    return f"{'.'.join(keys)}: {problem}." if keys else f"{problem}."
