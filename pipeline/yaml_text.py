"""YAML as people write it: `2e-4` is a number, and a repeated key is a mistake."""

import re
from typing import Any

import yaml

from actors.errors import InputError
from actors.storage import Place

_EXPONENT = ("tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789"))


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would read as a number."""


_Loader.add_implicit_resolver(*_EXPONENT)
_Dumper.add_implicit_resolver(*_EXPONENT)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def read(path: Place) -> Any:
    try:
        return parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. Check the path.") from None


def parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}. Correct the YAML there.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not readable YAML ({' '.join(str(error).split())}). Save it as UTF-8.") from None


def parse_value(text: str, origin: str) -> Any:
    """A value from the command line. Text stays as typed, colons and hashes too, unless it opens like YAML."""
    if text.startswith(("[", "{", '"', "'")) or re.fullmatch(r"[-+.]?\w[\w.+-]*|~", text):
        return parse(text, origin)
    return text


def dump(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False)
