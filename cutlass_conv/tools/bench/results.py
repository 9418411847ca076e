"""The CSV file: one row for each case, contestant and way of timing, whether timed or not."""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
FORMAT = "1"
# Contestants whose names start so are ours. The others are baselines.
OURS = "cutlass"


class Status(StrEnum):
    OK = "ok"
    WRONG = "wrong"
    FAILED = "failed"
    OUT_OF_MEMORY = "out of memory"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Machine:
    gpu: str
    torch: str
    cuda: str
    cudnn: str
    cutlass: str
    cutlass_conv: str
    date: str


@dataclass(frozen=True)
class Label:
    """Which case. A layer that several networks share is timed once, and names them all."""

    suite: str
    networks: str
    case: str
    step: str  # a pass, "inference" or "training"
    batch: int
    layout: str
    dtype: str
    flops: int = 0  # 0 where they are not counted

    @property
    def is_model(self) -> bool:
        return self.case == self.networks

    def __str__(self) -> str:
        suite = "" if self.is_model else f"{self.suite}: "
        return f"{suite}{self.case} {self.step}, batch {self.batch}, {self.layout}"


@dataclass(frozen=True)
class Row:
    """Times are for one call, and only a row that is OK has any."""

    label: Label
    contestant: str
    mode: str
    status: Status
    median_us: float | None = None
    q1_us: float | None = None
    q3_us: float | None = None
    rounds: int = 0
    copies: int = 0  # of the operands, used in turn
    error: float | None = None  # against float64
    detail: str = ""  # what went wrong, or else the kernels of ours that ran

    @property
    def is_ours(self) -> bool:
        return self.contestant.startswith(OURS)


@dataclass(frozen=True)
class Results:
    machine: Machine
    rows: tuple[Row, ...]


_COLUMNS = [
    *(field.name for field in (*fields(Label), *fields(Row)[1:], *fields(Machine))),
    "format",
]
_PARSERS: dict[str, Callable[[str], Any]] = {
    "str": str,
    "int": int,
    "float | None": lambda text: float(text) if text else None,
    "Status": Status,
}


@contextmanager
def writing(path: Path, machine: Machine) -> Iterator[Callable[[Row], None]]:
    """Each row is on disk at once, so a run that is killed loses only the case in hand."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, _COLUMNS)
        writer.writeheader()

        def write(row: Row) -> None:
            cells = asdict(row)
            cells |= cells.pop("label") | asdict(machine) | {"format": FORMAT}
            writer.writerow({k: f"{v:.6g}" if type(v) is float else v for k, v in cells.items()})
            file.flush()

        yield write


def read(path: Path) -> Results:
    with path.open(newline="", encoding="utf-8", errors="replace") as file:
        reader = csv.DictReader(file)
        try:
            # A run that was killed may have left half of a last row, which lacks the format.
            lines = [line for line in reader if line.get("format")]
        except csv.Error:
            lines = []
    if not lines:
        raise ValueError(f"{path} holds no results of cutlass-conv bench")
    if others := {line["format"] for line in lines} - {FORMAT}:
        raise ValueError(f"{path} has format {min(others)}, but this version reads {FORMAT}")
    try:
        machines = {_parsed(Machine, line) for line in lines}
        rows = tuple(_parsed(Row, line, label=_parsed(Label, line)) for line in lines)
    except (KeyError, ValueError) as error:
        raise ValueError(f"{path} has a missing column or a bad value: {error}") from None
    if len(machines) > 1:
        raise ValueError(f"{path} mixes {len(machines)} runs, whose times cannot be compared")
    for row in rows:
        if row.status is Status.OK and not (row.median_us and row.q1_us and row.q3_us):
            raise ValueError(f"{path} has no time for {row.contestant} in {row.label}")
    return Results(machines.pop(), rows)


def _parsed(kind: type[T], line: dict[str, str], **given: object) -> T:
    cells = {k: v for k, v in kind.__annotations__.items() if k not in given}
    return kind(**given, **{name: _PARSERS[type_](line[name]) for name, type_ in cells.items()})
