"""What the commands show."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from symserve.runtime.session import Session


def printable(text: object) -> str:
    """One line, in which a name from a model's file cannot pass for a terminal's control code."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def table(rows: Sequence[Sequence[object]], indent: str = "  ") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 60) for column in zip(*cells, strict=True)]
    lines = (indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    click.echo("".join(f"{line}\n" for line in lines), nl=False)


def show_ends(session: "Session") -> None:
    ends = {"input": session.inputs, "output": session.outputs}
    table([(kind, *item) for kind, specs in ends.items() for item in specs.items()])


@contextmanager
def progress(title: str) -> Iterator[Callable[[str], None]]:
    """On a terminal, a line with the current step and the time so far, erased at the end."""
    if not sys.stderr.isatty():
        yield lambda step: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task(printable(title))
        yield lambda step: display.update(task, description=printable(f"{title}: {step}"))
