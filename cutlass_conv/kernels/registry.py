"""Every kernel family, and the catalogue of kernels that the planner may choose."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from itertools import product
from typing import Any

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.generator.arch import ARCHS, Arch
from cutlass_conv.generator.spec import KernelSpec
from cutlass_conv.kernels import (
    depthwise,
    hopper,
    int8_fp8,
    mma,
    movement,
    pointwise,
    rounding,
    shortcuts,
    stem,
)
from cutlass_conv.kernels.common.functor import EpilogueSpec, general_name
from cutlass_conv.kernels.movement.routes import is_empty
from cutlass_conv.kernels.pointwise.moments import measuring, measuring_after, with_slots
from cutlass_conv.kernels.rounding.arithmetic import Rounded
from cutlass_conv.planning import flattening, patches
from cutlass_conv.planning.plan import Adapted, Route
from cutlass_conv.planning.request import AnyTask, Task
from cutlass_conv.problem import DType, Pass

RANKS = (2, 3)  # spatial axes: 1D convolutions run on the 2D kernels
# By the `family` of their specs. Of two that cost about the same, the earlier is taken.
FAMILIES = {
    "hopper": hopper.FAMILY,
    "stem": stem.FAMILY,
    "depthwise": depthwise.FAMILY,
    "mma": mma.FAMILY,
    "int8_fp8": int8_fp8.FAMILY,
    "rounding": rounding.family(lambda task, info, names: routes(task, info, names)),
    "movement": movement.FAMILY,
    "pointwise": pointwise.FAMILY,
}


def catalogue(
    arch: Arch,
    dtypes: Iterable[DType] = DType,
    passes: Iterable[Pass] = Pass,
    ranks: Iterable[int] = RANKS,
) -> list[KernelSpec]:
    """The kernels for these types, passes and ranks, with their general epilogues."""
    found = list[KernelSpec]()
    for rank, dtype, kind in product(ranks, dtypes, passes):
        specs = [spec for one in FAMILIES.values() for spec in one.kernels(arch, dtype, kind, rank)]
        # Copies and sums alone do no convolution.
        if any(spec.family != "movement" for spec in specs):
            found += specs
    return list(dict.fromkeys(found))


def routes(
    task: AnyTask,
    info: DeviceInfo,
    names: Collection[str] = (),
    families: Collection[str] = tuple(FAMILIES),
) -> list[Route]:
    """Every way that `families` have to do a task, also through any custom kernel among `names`."""
    if is_empty(task):
        return list(movement.FAMILY.routes(task, info, names))

    def offered(one: AnyTask) -> list[Route]:
        return [route for name in families for route in FAMILIES[name].routes(one, info, names)]

    if isinstance(task, Task) and task.moments:
        inner, own = (
            routes(one, info, names, families)
            for one in (replace(task, moments=None), with_slots(task))
        )
        able = [one for one in own if getattr(one.kernel, "may_measure", False)]
        return _by_family(_adapted(able, measuring), _adapted(inner, measuring_after, "measure"))
    if isinstance(task, Task) and task.shortcut:
        able = [one for one in offered(task) if one.kernel.family == "hopper"]
        apart = routes(replace(task, shortcut=None), info, names, families)
        summed = _adapted(able, shortcuts.in_one_sum, "one_sum")
        return _by_family(summed, _adapted(apart, shortcuts.as_residual))
    # Dropping or reordering taps would change what is rounded.
    if not isinstance(task, Task) or task.problem.rank == 2 or isinstance(task.arithmetic, Rounded):
        return offered(task)
    over_patches = patches.over_patches(task)
    first = _adapted(offered(over_patches), patches.gathering, "patches") if over_patches else []
    return first + _adapted(offered(flattening.trimmed(task)), flattening.trimming)


def _adapted(inner: list[Route], adapt: Callable[..., Any], label: str = "") -> list[Route]:
    return [
        Adapted(one.kernel, one, adapt, label, is_automatic=one.is_automatic, estimate=one.estimate)
        for one in inner
    ]


def _by_family(first: list[Route], second: list[Route]) -> list[Route]:
    return sorted([*first, *second], key=lambda route: list(FAMILIES).index(route.kernel.family))


def specs_called(name: str, archs: Iterable[Arch] = tuple(ARCHS.values())) -> list[KernelSpec]:
    """The specs that a kernel's name stands for, with no epilogue. sm_75 may have its own."""
    name, chosen = general_name(name), list(archs)
    known = [spec for arch in chosen for spec in catalogue(arch) if spec.name == name]
    custom = [spec for family in FAMILIES.values() for spec in family.custom(name)]
    return list(dict.fromkeys(known or custom))


def substitutes(spec: KernelSpec, arch: Arch) -> list[KernelSpec]:
    """What can take over from `spec` at sizes where it, or its plan's copies, would not do."""
    found = list(FAMILIES[spec.family].substitutes(spec, arch))
    if isinstance(spec, EpilogueSpec):
        found += movement.FAMILY.kernels(arch, spec.dtype, spec.kind, spec.rank)
    return found
