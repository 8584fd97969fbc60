"""A page and its blocks. Whatever is not `Markup` is escaped."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
from markupsafe import Markup

from actors.masking import masked
from pipeline.report.axes import is_number, number
from pipeline.text import printable

Block = Markup | str  # text makes a paragraph


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Link:
    """A table's cell that leads to a file beside the page."""

    text: str
    path: str


def _shown(value: Any) -> Any:
    if isinstance(value, Markup):
        return value
    return printable(masked(value), keep="\n\t") if isinstance(value, str) else value


def _cell(value: Any) -> str:
    return "n/a" if value is None else number(value) if is_number(value) and isinstance(value, float) else str(value)


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("pipeline.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["cell"] = _cell
_templates.tests["link"] = lambda value: isinstance(value, Link)


def render(title: str, sections: Sequence[Section], subtitle: str = "") -> str:
    """The whole file. A section without blocks is left out."""
    sections = [section for section in sections if section.blocks]
    return _templates.get_template("page.html").render(title=title, subtitle=subtitle, sections=sections)


def macro(name: str, *arguments: Any) -> Markup:
    """A macro of `parts.html` or `charts.html`."""
    module = _templates.get_template("charts.html" if name.endswith("_chart") else "parts.html").module
    return getattr(module, name)(*arguments)


def paragraph(text: Block) -> Markup:
    return macro("paragraph", text)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], highlight: int | None = None) -> Markup:
    """Floats are rounded, and None is shown as n/a. `highlight` is a row's index."""
    return macro("table", header, list(rows), highlight)


def grid(charts: Iterable[Markup]) -> Markup:
    return macro("grid", list(charts))


def figures(values: Mapping[str, Any]) -> Markup:
    """A row of headline figures, by their labels."""
    return macro("figures", values)


def preformatted(text: str) -> Markup:
    return macro("preformatted", text)


def folded(summary: str, blocks: Sequence[Block], is_open: bool = False) -> Markup:
    return macro("folded", summary, blocks, is_open)
