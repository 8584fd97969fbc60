"""Finding the code in a completion."""

import ast
import re
import textwrap
from collections.abc import Collection

from .._text import tagged
from .source import (
    DEFINITIONS,
    IMPORTS,
    bound_names,
    called_names,
    fenced_blocks,
    parse,
    try_parse,
    up_to_last_closed_block,
)

Piece = tuple[str, bool]  # A piece is source code, and whether it has to run without an error.

_MAX_CHARACTERS = 200_000  # Parsing happens outside the sandbox's caps, so the input has to be bounded.
_THINKING_ENDS = re.compile(r"</(?:think|thinking|reasoning)>")
_THINKING_STARTS = re.compile(r"\s*<(?:think|thinking)>")
_CODE_STARTS = re.compile(r"^(?:(?:async )?def \w|class \w|import \w|from [\w.]+ import |@\w|\w[\w, ]{0,80}= )", re.M)
_CLOSED_BODY = re.compile(r"\n*+(?:[ \t][^\n]*+\n++)++(?=[^\s#])")  # A line that is not indented ends a function.
_READS = re.compile(r"\binput\b|\bstdin\b|\b(?:open|read)\(0")
_WRITES = re.compile(r"\bprint\b|\bstdout\b")


def module_pieces(answer: str, names: Collection[str], starter: str) -> list[Piece]:
    """Return the code to import: the last block that defines one of `names`, or else a body for `starter`."""
    blocks = _blocks(answer)
    defining = [source for source, tree in blocks.items() if not bound_names(tree).isdisjoint(names)]
    # An example of use can bind a name too, by importing it.
    written = [source for source in defining if _defines(blocks[source], names)]
    if defining:
        return [(starter, False), *_with_helpers((written or defining)[-1], blocks)]
    if starter and answer.strip():
        body = answer if answer.lstrip("\n")[:1] in " \t" else (fenced_blocks(answer) or [answer])[-1]
        body = body if body.lstrip("\n")[:1] in " \t" else textwrap.indent(body, "    ")
        return [(_before_prose(f"{starter.rstrip()}\n{body}"), True)]
    return []


def program_pieces(answer: str) -> list[Piece]:
    """Return the code to run: the last block that reads input, or else the last block that prints."""
    blocks = _blocks(answer)
    programs = [*filter(_WRITES.search, blocks), *filter(_READS.search, blocks)]
    return _with_helpers(programs[-1], blocks) if programs else []


def extract_answer(text: str, tag: str, is_cut: bool, may_be_body: bool) -> str:
    """Return the part of a completion that holds its code. If it was cut off, only closed blocks count."""
    *thinking, answer = _THINKING_ENDS.split(text)
    if not thinking and _THINKING_STARTS.match(text):
        return ""
    # The tags may hold only a remark, with the code beside them.
    if (answers := tagged(answer, tag)) and (fenced_blocks(answers[-1]) or not fenced_blocks(answer)):
        answer, is_cut = answers[-1], False
    answer = answer.replace(f"<{tag}>```", "\n```").replace(f"```</{tag}>", "```\n")
    if is_cut:
        body = _CLOSED_BODY.match(answer) if may_be_body else None
        answer = body[0] if body else up_to_last_closed_block(answer)
    return answer if len(answer) <= _MAX_CHARACTERS else ""


def _blocks(answer: str) -> dict[str, ast.Module]:
    """Return each stretch of valid Python with its syntax tree, in order."""
    bare = textwrap.dedent(answer).strip()
    if try_parse(bare):
        sources = [bare]
    elif not (sources := fenced_blocks(answer)):
        start = _CODE_STARTS.search(bare)
        sources = [_before_prose(bare[start.start() if start else 0 :])]
    in_order = reversed(dict.fromkeys(reversed(sources)))
    return {source: tree for source in in_order if (tree := try_parse(source))}


def _before_prose(source: str) -> str:
    """Cut at the first line that is not Python, unless it is indented: then the code itself is broken."""
    for _ in range(3):  # The parser reports a stray apostrophe before any prose above it, so one cut may not do.
        try:
            parse(source)
            break
        except SyntaxError as error:
            lines = source.split("\n")
            if not error.lineno or error.lineno > len(lines) or lines[error.lineno - 1][:1].isspace():
                break
            source = "\n".join(lines[: error.lineno - 1])
    return source


def _defines(tree: ast.Module, names: Collection[str]) -> bool:
    return any(not isinstance(node, IMPORTS) and not bound_names(node).isdisjoint(names) for node in tree.body)


def _with_helpers(main: str, blocks: dict[str, ast.Module]) -> list[Piece]:
    """Return the main block, preceded by the other blocks' imports, helpers and constants but not their examples."""
    functions = {node.name for tree in blocks.values() for node in tree.body if isinstance(node, DEFINITIONS)}
    functions.add("input")
    before: list[Piece] = []
    after: list[Piece] = []
    taken: set[str] = set()
    pieces = before
    for source, tree in blocks.items():
        if source == main:
            pieces = after
            taken |= bound_names(tree)
            continue
        lines = source.split("\n")
        for node in tree.body:
            constant = isinstance(node, ast.Assign | ast.AnnAssign) and not called_names(node) & functions
            names = bound_names(node)
            if (constant or isinstance(node, DEFINITIONS + IMPORTS)) and (pieces is before or not names & taken):
                first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
                if not node.col_offset:  # A statement after a semicolon is on a line that is already included.
                    pieces.append(("\n".join(lines[first - 1 : node.end_lineno]), False))
                taken |= names
    return [*after, *before, (main, True)]
