"""What the terminal shows. Users' text is never read as markup or control codes."""

import time
from collections.abc import Sequence
from typing import Self

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jgprior.runner.report.escaping import printable

_LOG_SECONDS = 10


def say(message: str, style: str = "") -> None:
    lines = "\n".join(map(printable, message.split("\n")))
    Console(stderr=True, soft_wrap=True).print(Text(lines, style=style))


def show_table(header: Sequence[str], rows: Sequence[Sequence[object]], *, stderr: bool = False) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(stderr=stderr)
    (console if console.is_terminal else Console(stderr=stderr, width=250)).print(table)


class Monitor:
    """Progress bars on a terminal, and plain log lines anywhere else."""

    def __init__(self, total: int, done: int) -> None:
        self.total, self.done, self._logged_at, self._label = total, done, time.monotonic(), ""
        console = Console(stderr=True)
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
        )
        self._bars = progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._trials = self._bars.add_task("trials", total=total, completed=done)
        self._steps = self._bars.add_task("", total=None)

    def __enter__(self) -> Self:
        if not self._bars.disable:
            self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def begin(self, label: str) -> None:
        self._label = label
        self._bars.reset(self._steps, description=printable(label)[:50])

    def step(self, done: int, total: int) -> None:
        self._bars.update(self._steps, completed=done, total=total)
        if self._bars.disable and time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._log(f"{self._label}: step {done} of {total}")

    def finish(self, label: str, status: str) -> None:
        self.done += 1
        self._bars.update(self._trials, completed=self.done)
        if self._bars.disable:
            self._log(f"[{self.done}/{self.total}] {label}: {status}")

    def _log(self, line: str) -> None:
        self._logged_at = time.monotonic()
        say(line)
