"""`profile`, and its report."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType
from rich.text import Text
from torch import nn

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.devices.simulator.device import SimulatedKernel, Simulator
from cutlass_conv.dispatch.binding import launch_of, load_kernels
from cutlass_conv.generator.progress import build_pool
from cutlass_conv.nn.model_call import Keywords
from cutlass_conv.ops.call_records import call_of
from cutlass_conv.planning import cost
from cutlass_conv.planning.plan import Step
from cutlass_conv.planning.views import ALIGNMENT
from cutlass_conv.problem import DType
from cutlass_conv.tools.inspecting.explanation import Explanation, PassPlan, explain
from cutlass_conv.tools.inspecting.interception import Site
from cutlass_conv.tools.profiling import sampling, sass
from cutlass_conv.tools.profiling.sampling import Counts
from cutlass_conv.tools.tables import Report, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROOM_FOR_ALL_COLUMNS = 170


@dataclass(frozen=True)
class LaunchProfile:
    site: Site
    name: str  # of its pass
    kernel: str
    counts: Counts
    expected: cost.Work  # what the planner worked out from the tiles
    limits: Mapping[str, float]  # the seconds that each part of the GPU needs
    overhead_seconds: float  # that nothing overlaps
    floor_seconds: float  # its part of the pass's roofline. A copy or a sum has none

    @property
    def seconds(self) -> float:
        """Modelled."""
        return self.overhead_seconds + max(self.limits.values())

    @property
    def limiter(self) -> str:
        terms = {**self.limits, "launch": self.overhead_seconds}
        return max(terms, key=terms.__getitem__)


@dataclass(frozen=True, repr=False)
class Profile(Report):
    device: DeviceInfo
    launches: tuple[LaunchProfile, ...]  # in the order in which they would run
    fallbacks: tuple[PassPlan, ...]  # which are in no total
    as_if_converted: bool

    @property
    def seconds(self) -> float:
        """Modelled."""
        return sum(one.seconds for one in self.launches)

    @property
    def floor_seconds(self) -> float:
        return sum(one.floor_seconds for one in self.launches)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw each launch's time against its floor, and save that if `path` is given."""
        from cutlass_conv.tools.profiling.plot import figure

        made = figure(self)
        if path is not None:
            made.savefig(path, dpi=110)
        return made

    def parts(self, width: int) -> Iterator[RenderableType]:
        state = ", as if it were converted" if self.as_if_converted else ""
        yield Text(f"The model on the {self.device.name}{state}:\n")
        yield self._table(is_wide=width >= _ROOM_FOR_ALL_COLUMNS)
        shares = limiter_shares(self.launches)
        ratio = (
            f", {self.seconds / self.floor_seconds:.2f}x the floor" if self.floor_seconds else ""
        )
        yield Text(
            f"\n{len(self.launches)} launches take {self.seconds * 1e6:,.0f} µs{ratio}. "
            f"Limited by: {shares or 'nothing'}.\nWork is counted in the simulator, on a few "
            "blocks of each launch. Times are modelled, not measured."
        )
        for left in self.fallbacks:
            yield Text(f"Left out: {left.site} {left.name}, on PyTorch: {left.fallback}", "yellow")

    def _table(self, is_wide: bool) -> RenderableType:
        numbers = ["µs", "floor", "L2 MB"]
        if is_wide:
            numbers += ["sector use", "shared MB", "conflicts", "M instr.", "math", "GMAC"]
            numbers += ["blocks/room", "registers"]
        first = ("layer", "kernel") if is_wide else ("layer and kernel",)
        rows, shown = table(*first, "limiter", *numbers, numbers=numbers), ""
        for one in self.launches:
            counts, site = one.counts, f"{one.site} {one.name}"
            if not is_wide and shown != site:
                rows.add_row(Text(shown := site, "bold"))
            issued = sum(counts.instructions.values())
            useful = sum(counts.instructions.get(kind, 0) for kind in ("tensor", "fma"))
            cells = (
                f"{one.seconds * 1e6:.1f}",
                f"{one.floor_seconds * 1e6:.1f}" if one.floor_seconds else "",
                f"{counts.l2_bytes / 1e6:.1f}",
                f"{counts.sector_use:.0%}",
                f"{counts.shared_bytes / 1e6:.1f}",
                f"{counts.conflicts / max(counts.wavefronts, 1):.0%}",
                f"{issued / 1e6:.2f}",
                f"{useful / max(issued, 1):.0%}",
                f"{counts.tensor_macs / 1e9:.2f}",
                f"{counts.blocks}/{counts.resident_blocks}",
                str(counts.registers),
            )
            rows.add_row(*[Text(site)] * is_wide, one.kernel, one.limiter, *cells[: len(numbers)])
        return rows


def limiter_shares(launches: Sequence[LaunchProfile], most: int | None = None) -> str:
    """The share of the time that each limiter accounts for, the largest first."""
    spent = defaultdict[str, float](float)
    for one in launches:
        spent[one.limiter] += one.seconds
    names = sorted(spent, key=spent.__getitem__, reverse=True)[:most]
    return ", ".join(f"{name} {spent[name] / sum(spent.values()):.0%}" for name in names)


def profile(
    model: nn.Module,
    *inputs: Any,
    arch: str | None = None,
    kwargs: Keywords = None,
    method: str | None = None,
) -> Profile:
    """For each launch of `model(*inputs)`: its counted work, its modelled time, and its limiter.

    The arguments are those of `explain`, and meta tensors will do. It needs no GPU: it builds the
    kernels, and runs a few blocks of each distinct launch in the simulator.

    >>> with torch.no_grad():  # doctest: +SKIP
    ...     print(profile(model, x, arch="sm_90"))
    """
    sass.nvdisasm()  # better to miss it before the builds than after
    return profile_of(explain(model, *inputs, arch=arch, kwargs=kwargs, method=method))


def profile_of(explanation: Explanation) -> Profile:
    info = explanation.device
    work = [(one, step) for one in explanation.passes for step in one.steps]
    simulator = Simulator(info.arch, sm_count=info.sm_count)
    kernels = load_kernels(simulator, (step.kernel for _, step in work))
    launches = [
        launch_of(step, kernel.build, simulator)
        for (_, step), kernel in zip(work, kernels, strict=True)
    ]

    def count(i: int) -> Counts:
        (one, step), kernel = work[i], kernels[i]
        assert isinstance(kernel, SimulatedKernel)
        with sampling.zeros(launches[i], _skews(one)) as bases:
            return sampling.count(step, kernel, launches[i], bases, info.sm_count)

    keys = [(step.kernel, launch) for (_, step), launch in zip(work, launches, strict=True)]
    distinct = {key: i for i, key in enumerate(keys)}
    with build_pool(len(os.sched_getaffinity(0))) as pool:
        counted = dict(zip(distinct, pool.map(count, distinct.values()), strict=True))
    found = []
    for (one, step), key in zip(work, keys, strict=True):
        times = (
            limits(counted[key], step, info),
            step.work.overhead_seconds(info),
            _floor(one, step),
        )
        found.append(
            LaunchProfile(one.site, one.name, step.kernel.name, counted[key], step.work, *times)
        )
    return Profile(info, tuple(found), explanation.fallbacks, explanation.as_if_converted)


def limits(counts: Counts, step: Step, info: DeviceInfo) -> dict[str, float]:
    """The cost model's, with what was counted in place of what the plan expects."""
    work = step.work._replace(
        fill=1 / (counts.busiest_share * info.sm_count),
        l2_bytes=counts.l2_bytes,
        shared_bytes=counts.wavefronts * cost.WAVEFRONT_BYTES,
        instructions=sum(counts.instructions.values()),
    )
    is_double = getattr(step.kernel, "dtype", None) is DType.F64
    fma_rate = cost.peak_macs(DType.F64 if is_double else DType.F32, info, tensor_cores=False)
    fma_seconds = 32 * counts.instructions.get("fma", 0) / (fma_rate * work.fill)
    return {**work.limits(info), cost.FMA_UNITS: fma_seconds}


def _floor(one: PassPlan, step: Step) -> float:
    """The launches that multiply share their pass's floor."""
    return one.floor_seconds * step.work.macs / max(1, sum(each.work.macs for each in one.steps))


def _skews(one: PassPlan) -> dict[int, int]:
    assert one.call is not None
    operator, call = call_of(one.call)
    given = ((i, t) for i, t in enumerate(call[: operator.tensors]) if t is not None)
    return {i: t.storage_offset() * t.itemsize % ALIGNMENT for i, t in given}
