"""An HTML page and its blocks. Whatever is not `Markup` is masked and escaped."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
from markupsafe import Markup

from actors.masking import masked
from pipeline.text import escaped

Block = Markup | str  # text makes a paragraph


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Link:
    """A table cell that links to a file beside the page."""

    text: str
    path: str


def is_number(value: object) -> bool:
    """Whether the value can be drawn, which NaN and huge numbers cannot."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0:.4g}"


def _sanitised(value: Any) -> Any:
    return escaped(masked(value)) if isinstance(value, str) and not isinstance(value, Markup) else value


def _cell(value: Any) -> str:
    if value is None:
        return "n/a"
    return number(value) if isinstance(value, float) and is_number(value) else str(value)


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("pipeline.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_sanitised,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["cell"] = _cell
_templates.tests["link"] = lambda value: isinstance(value, Link)


def render(title: str, sections: Sequence[Section], subtitle: str = "") -> str:
    """Return the whole file. A section without blocks is left out."""
    sections = [section for section in sections if section.blocks]
    return _templates.get_template("page.html").render(title=title, subtitle=subtitle, sections=sections)


def macro(name: str, *arguments: Any) -> Markup:
    """Call a macro of `parts.html` or `charts.html`."""
    module = _templates.get_template("charts.html" if name.endswith("_chart") else "parts.html").module
    return getattr(module, name)(*arguments)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], highlight: int | None = None) -> Markup:
    """Return a table, with floats rounded and None shown as n/a. `highlight` is a row's index."""
    return macro("table", header, list(rows), highlight)


def figures(values: Mapping[str, Any]) -> Markup:
    """Return a row of headline figures with their labels."""
    return macro("figures", values)


def folded(summary: str, blocks: Sequence[Block], is_open: bool = False) -> Markup:
    return macro("folded", summary, blocks, is_open)
