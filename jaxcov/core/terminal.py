"""Prints text, tables and progress bars. Names from users' files are never read as markup."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from jaxcov.core.spelling import respell


def printable(text: object) -> str:
    """Returns text with its control characters escaped, so that a layer's name cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def format_count(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_rows(rows: Sequence[int]) -> str:
    """Returns the first ten row numbers as text."""
    return ", ".join(map(str, rows[:10])) + (", ..." if len(rows) > 10 else "")


class Terminal:
    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self.console = Console(markup=False, highlight=False, emoji=False, quiet=quiet)
        if not self.console.is_terminal:
            self.console.width = 10_000  # a file has no edge to wrap at

    def say(self, text: str = "") -> None:
        if not self.quiet:
            self.console.print(printable(respell(text)), soft_wrap=True)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
        """Prints a table. The columns after the first `text_columns` hold numbers, and are right-aligned."""
        if self.quiet:
            return
        columns = [
            Column(printable(name), justify="left" if i < text_columns else "right", overflow="fold")
            for i, name in enumerate(header)
        ]
        table = Table(*columns, box=None, pad_edge=False, show_header=any(header))
        for row in rows:
            table.add_row(*(f"{cell:,}" if isinstance(cell, int) else printable(cell) for cell in row))
        self.console.print(table)

    @contextlib.contextmanager
    def progress(self, unit: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
        """Shows a progress bar during a block, on a terminal only, and yields `update(done, note)`."""
        if self.quiet or not self.console.is_terminal:
            yield lambda done, note: None
            return
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn(unit),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
        )
        with Progress(*columns, console=self.console, transient=True, refresh_per_second=5) as bar:
            task = bar.add_task("", total=total)
            yield lambda done, note: bar.update(task, completed=done, description=note)
