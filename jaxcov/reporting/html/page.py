"""A page's blocks and their rendering. The template escapes every text, and the page may run no script."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jinja2

from jaxcov.core.terminal import Terminal, printable

MOST_ROWS = 500  # of a table, so that a page opens quickly


class Share(NamedTuple):
    """A table cell that shows a share as a bar."""

    text: str
    share: float | None


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    text_columns: int = 1


class Picture(NamedTuple):
    uri: str
    caption: str
    sound: str = ""  # the URI of what it draws


class Marked(NamedTuple):
    stretches: Sequence[tuple[str, str, str]]  # what stays, what is gone, and what is new


class Example(NamedTuple):
    caption: str
    shown: Sequence[Picture | Marked | Table | str]


class CommandLine(NamedTuple):
    words: Sequence[str]  # quoted for a shell


class DownloadLink(NamedTuple):
    uri: str
    name: str


class Fold(NamedTuple):
    title: str
    blocks: Sequence[Any]
    open: bool = False
    note: str = ""


class Section(NamedTuple):
    title: str
    blocks: Sequence[Any]  # of the kinds above, and paragraphs as text


@dataclass
class Page:
    title: str
    verdict: str
    reasons: list[str] = field(default_factory=list)
    gates: list[tuple[bool, str]] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)


class Transcript(Terminal):
    """A terminal that collects what a command prints, as blocks of a page."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[Any] = []

    def say(self, text: str = "") -> None:
        self.blocks += filter(None, [text.strip()])

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
        self.blocks.append(Table(header, list(rows), text_columns))


def uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def embed_image(image: Any, caption: str, sound: str = "") -> Picture:
    image.save(file := io.BytesIO(), "PNG")
    return Picture(uri("image/png", file.getvalue()), caption, sound)


def embed_figure(figure: Any, caption: str) -> Picture:
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return Picture(uri("image/svg+xml", file.getvalue()), caption)


def _format_value(value: object) -> object:
    if isinstance(value, int):
        return f"{value:,}"
    return value if hasattr(value, "__html__") else printable(value)


def html(page: Page) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_format_value,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.globals.update(kind=lambda block: type(block).__name__, most_rows=MOST_ROWS)
    return templates.get_template("page.html").render(page=page)
