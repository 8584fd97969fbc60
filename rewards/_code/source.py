"""Reading Python source without running it."""

import ast
import re
import textwrap
import warnings

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)

_FENCE = re.compile(r"(?:[^`]*+|\s*+)(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<language>[\w+#-]*+)[^`]*+")
_PYTHON = re.compile(r"py(?:thon)?[\d.]*", re.IGNORECASE)


def parse(source: str) -> ast.Module:
    """Parse the source, raising SyntaxError however it is broken."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error)) from error


def try_parse(source: str) -> ast.Module | None:
    try:
        return parse(source)
    except SyntaxError:
        return None


def bound_names(statement: ast.AST) -> set[str]:
    """Return the module-level names that a statement binds."""
    names, waiting = set(), [statement]
    while waiting:
        node = waiting.pop()
        if isinstance(node, DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif not is_main_guard(node):
            waiting += ast.iter_child_nodes(node)
    return names


def called_names(node: ast.AST) -> set[str]:
    calls = (call.func for call in ast.walk(node) if isinstance(call, ast.Call))
    return {function.id for function in calls if isinstance(function, ast.Name)}


def is_main_guard(node: ast.AST) -> bool:
    match node:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
            return True
    return False


def fenced_blocks(text: str) -> list[str]:
    """Return the Markdown blocks that are marked as Python, or else the unmarked ones. The last may be unclosed."""
    blocks, _ = _read_fences(text.replace("\r\n", "\n").split("\n"))
    marked = [lines for language, lines in blocks if _PYTHON.fullmatch(language)]
    chosen = marked or [lines for language, lines in blocks if not language]
    return [textwrap.dedent("\n".join(lines)) for lines in chosen if any(map(str.strip, lines))]


def up_to_last_closed_block(text: str) -> str:
    lines = text.replace("\r\n", "\n").split("\n")
    return "\n".join(lines[: _read_fences(lines)[1]])


def _read_fences(lines: list[str]) -> tuple[list[tuple[str, list[str]]], int]:
    """Return each block's language and lines, and the number of the line on which the last closed block ends."""
    blocks: list[tuple[str, list[str]]] = []
    fence, indent, closed_at = "", 0, 0
    for number, line in enumerate(lines, start=1):
        if not fence:
            if opening := _FENCE.fullmatch(line):
                fence, indent = opening["fence"], _indent(line)
                blocks.append((opening["language"], []))
        elif line.rstrip().endswith(fence) and (_indent(line) < indent + 4 or line.strip(fence[0] + " \t")):
            blocks[-1][1].append(line.rstrip().rstrip(fence[0]))
            fence, closed_at = "", number
        else:
            blocks[-1][1].append(line)
    return blocks, closed_at


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
