"""What the reports share: a plain table, and printing with or without rich."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table

_NO_WRAPPING = 1000


def table(*headings: str, numbers: Collection[str] = ()) -> Table:
    """A name that does not fit is folded, never cut short."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        made.add_column(heading, justify="right" if heading in numbers else "left", overflow="fold")
    return made


class Report(ABC):
    """`print` gives one line for each row, and `rich.print` fits the terminal."""

    @abstractmethod
    def parts(self, width: int) -> Iterable[RenderableType]: ...

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterable[RenderableType]:
        return self.parts(options.max_width)

    def __str__(self) -> str:
        text = io.StringIO()
        console = Console(file=text, width=_NO_WRAPPING, color_system=None, force_jupyter=False)
        console.print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __repr__(self) -> str:
        return str(self)
