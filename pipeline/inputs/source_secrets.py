"""Secrets that are written into the rewards' own files."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from actors.masking import is_secret, masked, shaped_secrets

_SETTING = re.compile(r"""([\w-]{1,80})["']?[ \t]*[:=][ \t]*["']?(\w[^\s"',]{5,})""")


def secrets_in(name: str, data: bytes) -> set[str]:
    """Those that the file itself shows to be secrets, by their shape or by the name that they are given."""
    text = data.decode(errors="replace")
    if name.endswith(".py"):
        named = list(_named_constants(data))
    else:  # as in .env, JSON or YAML. In prose, a word may follow "secret:" too.
        named = [(key, value) for key, value in _SETTING.findall(text) if not value.rstrip(".").isalpha()]
        named += [(Path(name).stem, text.strip())] if len(text.split()) == 1 else []  # as in key.txt
    return {value for key, value in named if is_secret(key, value)} | shaped_secrets(text)


def holds_secret(name: str, data: bytes) -> bool:
    text = data.decode(errors="replace")
    return bool(secrets_in(name, data)) or masked(text) != text


def _named_constants(source: bytes) -> Iterator[tuple[str, str]]:
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            for name, value in _bindings(node):
                yield from ((_name(name), text) for text in _texts(value))


def _bindings(node: ast.AST) -> list[tuple[ast.AST | None, ast.AST | None]]:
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
