"""Plots of speedups, drawn from a CSV file and saved beside it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from cutlass_conv.tools.bench.results import Machine, Status, read
from cutlass_conv.tools.bench.selection import MODES
from cutlass_conv.tools.bench.speedups import Group, Match, groups, mean_speedup, ratio_text

_STYLES = {"kernel": ("#0072b2", "o"), "eager": ("#e69f00", "s"), "graph": ("#009e73", "^")}
_ROW_INCHES = 0.27

Panel = list[tuple[Group, Match]]


def draw(csv: Path) -> list[Path]:
    """One figure for each suite, batch and layout in which anything was timed."""
    results = read(csv)
    figures: dict[tuple[str, int, str, str], dict[str, Panel]] = defaultdict(
        lambda: defaultdict(list)
    )
    for group, among in groups(results.rows).items():
        title = f"{group.ours} / {group.baseline}"
        title = title if group.model else f"{group.step}: {title}"
        panels = figures[group.suite, group.batch, group.layout, group.dtype]
        panels[title] += [(group, match) for match in among]
    saved = []
    for (suite, batch, layout, dtype), panels in figures.items():
        if any(match.speedup for panel in panels.values() for _, match in panel):
            saved.append(csv.with_name(f"{csv.stem}-{suite}-{batch}-{layout}.png"))
            title = f"{suite}, batch {batch}, {layout}, {dtype}"
            figure(panels, title, results.machine).savefig(saved[-1], dpi=110)
    return saved


def figure(panels: dict[str, Panel], title: str, machine: Machine) -> Figure:
    everything = [match for panel in panels.values() for _, match in panel]
    labels = {match.ours.label.case: match.ours.label for match in everything}
    places = {case: place for place, case in enumerate(labels)}
    size = max(3.2 + 3.3 * len(panels), 9), 2.1 + _ROW_INCHES * max(len(places), 3)
    made = Figure(size, layout="constrained")
    made.suptitle(
        f"{title}\nmeasured on {machine.gpu}, torch {machine.torch}, cuDNN {machine.cudnn}"
    )
    row = made.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    ends = [end for match in everything if match.speedup for end in match.bounds]
    targets = {group.target for panel in panels.values() for group, _ in panel if group.target}
    limits = min(*ends, 0.8) / 1.1, max(*ends, *targets, 1.25) * 1.1
    for axes, (heading, panel) in zip(row, panels.items(), strict=True):
        _frame(axes, limits, len(places))
        _points(axes, panel, places.__getitem__)
        axes.set_title(heading + _means(panel), fontsize=9)
    is_mixed = len({label.networks for label in labels.values()}) > 1
    names = [
        f"{label.networks.split()[0]}  {case}" if is_mixed and not label.is_model else case
        for case, label in labels.items()
    ]
    row[0].set_yticks(range(len(names)), names, fontsize=8)
    modes = [mode for mode in MODES if any(match.ours.mode == mode for match in everything)]
    keys = [
        Line2D([], [], color=_STYLES[m][0], marker=_STYLES[m][1], ls="", label=m) for m in modes
    ]
    keys += [Line2D([], [], color="black", ls="--", label="target")] * bool(targets)
    made.legend(
        handles=keys,
        loc="outside lower center",
        ncols=len(keys),
        frameon=False,
        title="Speedup, with the range that the quartiles allow. Losses are shaded.",
    )
    return made


def _frame(axes: Axes, limits: tuple[float, float], rows: int) -> None:
    axes.set_xscale("log", base=2)
    axes.set(xlim=limits, ylim=(rows - 0.5, -0.5))
    octaves = math.log2(limits[1] / limits[0])
    steps = (1, 1.25, 1.5) if octaves < 2 else (1, 1.5) if octaves < 3.5 else (1,)
    axes.xaxis.set_major_locator(LogLocator(2, steps, numticks=8))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}x"))
    axes.tick_params("x", labelsize=8)
    axes.axvspan(limits[0], 1, color="#fbeaea", zorder=0)
    axes.axvline(1, color="grey", linewidth=0.8)
    for row in range(1, rows):
        axes.axhline(row - 0.5, color="#dddddd", linewidth=0.5)


def _points(axes: Axes, panel: Panel, place_of: Callable[[str], int]) -> None:
    by_case: dict[tuple[int, float | None], list[Match]] = defaultdict(list)
    for group, match in panel:
        by_case[place_of(match.ours.label.case), group.target].append(match)
    for (place, target), among in by_case.items():
        if target:
            axes.vlines(target, place - 0.5, place + 0.5, color="black", linestyles="--")
        if not any(match.speedup for match in among):
            where = axes.get_yaxis_transform()
            axes.text(
                0.98, place, _why_not(among), transform=where, ha="right", va="center", size=7
            )
        for match in among:
            if speedup := match.speedup:
                (low, high), (colour, marker) = match.bounds, _STYLES[match.ours.mode]
                height = place + 0.25 * (MODES.index(match.ours.mode) - 1)
                axes.plot([low, high], [height, height], color=colour, linewidth=1)
                axes.plot(speedup, height, color=colour, marker=marker, markersize=4)


def _why_not(among: Sequence[Match]) -> str:
    rows = (row for match in among for row in (match.ours, match.baseline))
    return next(f"{row.contestant}: {row.status}" for row in rows if row.status is not Status.OK)


def _means(panel: Panel) -> str:
    if panel[0][0].model:
        return ""
    means = {mode: mean_speedup((match for _, match in panel), mode) for mode in MODES}
    listed = ", ".join(f"{mode} {ratio_text(mean)}" for mode, mean in means.items() if mean)
    return f"\ngeometric means\n{listed or 'none'}"
