"""Finds secrets that are written in the rewards' own files."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from actors.masking import is_secret, masked, shaped_secrets

_ASSIGNMENT = re.compile(r"""([\w-]{1,80})["']?[ \t]*[:=][ \t]*["']?(\w[^\s"',]{5,})""")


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
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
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
