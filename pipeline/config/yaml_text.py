"""Reads and writes YAML 1.2, in which `2e-4` is a number, `010` is ten and `off` is a word."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from actors.errors import InputError
from actors.runtime.storage import StoragePath
from actors.scoring.built_ins import declared_options
from pipeline.data.encodings import encoding_of
from pipeline.data.table import MAX_DEPTH

log = logging.getLogger("grpo")

_TAG = "tag:yaml.org,2002:"
_MAX_REPEATED = 100_000  # values, or hundreds of characters, that aliases may add
# The next three patterns match dotted keys: those that hold prose, those that are always text, and possible switches.
_PROSE = re.compile(r"(.*[._])?(prompt|rubric|content)(\.\d+)?")
_TEXT = re.compile(
    r"model|output_dir|trl\.(run_name|project|model_init_kwargs\.revision)|(stages\.\d+\.)?data\.(system_prompt"
    r"|prompt_column|few_shot\.\d+\.content|(train|eval)(\.(path|subset|split|revision|sheet))?)"
)
_MAY_BE_SWITCH = re.compile(r"(trl|lora|tune\.space)\.(?!.*(_strategy|run_name|project)\b).*|tune\.early_stopping")
_SWITCHES = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_NUMBER_SINCE_1_2 = re.compile(r"[-+]?0[\d_]+|[-+]?0o[0-7_]+|[-+]\.[\d_]+|[-+.\d]*_[-+.\d_eE]*")


class _Dumper(yaml.SafeDumper):
    """Quotes all text that looks like a number, so that readers of YAML 1.1 and 1.2 agree on what is written."""


_Dumper.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+.\d_eEo]+$"), list("-+.0123456789"))


def read(path: StoragePath) -> Any:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. Check the path.") from None
    return parse(data.decode(encoding_of(data, str(path))), str(path))


def parse(text: str, origin: str, key: str = "") -> Any:
    """Parse YAML, and refuse what it would misread. `key` is the dotted key under which the text stands in a config."""
    reader = YAML(typ="safe", pure=True)
    reader.max_depth = MAX_DEPTH
    try:
        root = reader.compose(text)
        if root is None:
            return None
        is_stored = any(name == "run.format_version" for name, _ in _scalars(root, key, len(text)))
        for name, node in _scalars(root, key, len(text)):
            if not node.style:
                _validate_prose(name, node, text)
                _retag(name, node, is_stored)
        return reader.constructor.construct_document(root)
    except MaxDepthExceededError as error:
        line = error.problem_mark.line + 1
        raise InputError(f"{origin}, line {line}: it is nested past {MAX_DEPTH} levels. Flatten it.") from None
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}. {_advice(error, text)}.") from None
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        raise InputError(f"{origin} is not readable YAML ({' '.join(str(error).split())}). Correct it.") from None


def parse_value(text: str, key: str) -> Any:
    """Parse an override's value. Text stays as typed, colons and hashes included, unless it opens like YAML."""
    if text.startswith(("[", "{", '"', "'")) or re.fullmatch(r"[-+.]?\w[\w.+-]*|~", text):
        return parse(text, key, key)
    return text


def dump(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False)


def _scalars(root: Node, key: str, length: int) -> Iterator[tuple[str, ScalarNode]]:
    """Yield each scalar with its dotted key, as often as aliases repeat it. A mapping's own keys get an empty one."""
    room = length + _MAX_REPEATED
    pending: list[tuple[str, Node, tuple[Node, ...]]] = [(key, root, ())]
    while pending:
        name, node, above = pending.pop()
        room -= 1 + len(node.value) // 100
        if any(node is outer for outer in above):
            raise _problem(node, f"an alias makes {name} hold itself", "Remove that alias")
        if room < 0 or len(above) > MAX_DEPTH:
            raise _problem(node, "aliases make the config too large or too deep", "Use fewer aliases inside aliases")
        inner: list[tuple[str, Node]] = []
        if isinstance(node, MappingNode):
            inner = _entries(name, node)
        elif isinstance(node, SequenceNode):
            inner = [(f"{name}.{index}", item) for index, item in enumerate(node.value)]
        elif isinstance(node, ScalarNode):
            yield name, node
        pending += [(each.removeprefix("."), item, (*above, node)) for each, item in reversed(inner)]


def _entries(name: str, node: MappingNode) -> list[tuple[str, Node]]:
    seen, entries = set(), []
    for key, value in node.value:
        if not isinstance(key, ScalarNode):
            raise _problem(key, "a list or a mapping stands where a key belongs", "Quote text that starts with {")
        if key.value in seen:
            raise _problem(key, f"{key.value!r} is given twice", "Remove one")
        seen.add(key.value)
        entries += [("", key), (name if key.value == "<<" else f"{name}.{key.value}", value)]
    return entries


def _validate_prose(name: str, node: ScalarNode, text: str) -> None:
    """Refuse ` #` in an unquoted prompt, where it is more often text, such as `#### 42`, than a comment."""
    if not _PROSE.fullmatch(name) or node.value in ("null", "~"):
        return
    before, after = text[: node.end_mark.index], text[node.end_mark.index :]
    own_line = re.split(r"[\r\n]", text[: node.start_mark.index])[-1]
    indent = len(own_line) - len(own_line.lstrip(" -"))
    goes_on_below = re.match(rf"[ \t]*(\r\n?|\n) {{{indent + 1},}}#", after)
    if re.match(r"[ \t]*#", after) or goes_on_below or (not node.value and re.search(r":[ \t]+#.*\s*$", before)):
        fix = "Put the text in quotes, or the comment on a line of its own"
        raise _problem(node, f"YAML would cut {name} off at the #, which starts a comment", fix)


def _retag(name: str, node: ScalarNode, is_stored: bool) -> None:
    """Retag an unquoted scalar as text or as a boolean where its key calls for that."""
    kind = str(node.tag).removeprefix(_TAG)
    switch = _SWITCHES.get(node.value.lower())
    is_text = kind in ("timestamp", "value") or (kind != "null" and _TEXT.fullmatch(name))
    # A run's config.yaml never spells a number like `010`, and release 0.1.0 stored such text without quotes.
    if is_text or (is_stored and _NUMBER_SINCE_1_2.fullmatch(node.value)):
        node.tag = f"{_TAG}str"
    elif switch and _may_be_switch(name):  # A library would take the word "no" for true.
        node.tag, node.value = f"{_TAG}bool", switch
    elif switch and ".args." in name:
        log.warning("%s: %s can be a word or a switch. Quote it, or write %s.", name, node.value, switch)


def _may_be_switch(name: str) -> bool:
    if ".args." in name and name.rpartition(".")[2] in declared_options("switches"):
        return True
    return bool(_MAY_BE_SWITCH.fullmatch(name))


def _problem(node: Node, problem: str, fix: str) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=node.start_mark, note=fix)


def _advice(error: MarkedYAMLError, text: str) -> str:
    if error.note and "http" not in error.note:
        return error.note
    if "'\\t'" in str(error.problem):
        return "Indent with spaces, not tabs"
    if re.search(r"(^|:|-)\N{NO-BREAK SPACE}", text, re.MULTILINE):
        return "Replace the no-break spaces, which come with text from a web page, by plain ones"
    if "escape" in str(error.problem):
        return "Put text with backslashes in single quotes"
    return "Correct the YAML there, and quote text that holds a colon or brackets"
