"""Routes for reduced-precision convolution: round the operands, sum, then round the output.

The sums take the fastest of three levels that keeps their values:

1. the ordinary TF32 kernels, which write fp32, if nothing inside is rounded and fp32 is enough;
2. `mma.sync` with rounding after each chunk;
3. CUDA cores.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.kernels.common.family import Routes
from cutlass_conv.kernels.mma.routes import joined_groups
from cutlass_conv.kernels.movement import launches as movement_launches
from cutlass_conv.kernels.rounding.arithmetic import Arithmetic, Rounded, Stage
from cutlass_conv.kernels.rounding.launches import Padding, add_rounding, add_sums
from cutlass_conv.kernels.rounding.spec import DirectSpec, MmaSpec, SimtSpec
from cutlass_conv.planning.plan import Draft, Route
from cutlass_conv.planning.request import AnyTask, Epilogue, Request, Task
from cutlass_conv.planning.views import View
from cutlass_conv.problem import DType, Pass, Problem, ceil_div

_INNER = (Stage.PRODUCT, Stage.PARTIAL_SUM, Stage.ACCUMULATOR)

# A shorter chunk would be mostly padding on tensor cores, in time and in memory.
_SHORTEST_CHUNK = 3
# Groups with fewer filters than these leave too much of a tile idle.
_FEWEST_FOR_MMA, _FEWEST_FOR_SIMT = 8, 17


def why_too_large(problem: Problem) -> str | None:
    threads = ceil_div(problem.output_pixels, DirectSpec.pixels) * problem.k
    if max(problem.input_pixels, problem.output_pixels, threads, problem.k * problem.taps) < 2**30:
        return None
    return "a reduced-precision layer has too many pixels for 32-bit indices: split the batch"


def routes(
    ordinary: Routes, task: AnyTask, info: DeviceInfo, names: Collection[str]
) -> Iterator[Route]:
    """The fastest level is automatic. Where every order of a sum gives the same bits, a pin or a
    tuning record may choose another."""
    if not isinstance(task.arithmetic, Rounded):
        return
    rules, found = task.arithmetic.rules, list[Route]()
    if not (isinstance(task, Task) and task.kind is Pass.FPROP) or _suits_level_1(task, rules):
        inner = _ordinary_task(Draft(Request((), 0), info, movement_launches), task)
        offered = ordinary(inner, info, names)
        found += [
            OrdinaryRoute(one.kernel, one, is_automatic=one.is_automatic, estimate=one.estimate)
            for one in offered
        ]
    if isinstance(task, Task) and task.kind is Pass.FPROP:
        real, k = rules.real(Stage.ACCUMULATOR), task.problem.k_per_group
        simt, direct = SimtSpec(real), DirectSpec(real)
        kernels: list[MmaSpec | SimtSpec | DirectSpec]
        kernels = [simt, direct] if k >= _FEWEST_FOR_SIMT else [direct, simt]
        if MmaSpec(real).runs_on(info.arch) and _chunk_for_tensor_cores(task.problem, rules):
            kernels.insert(0, MmaSpec(real))
        for kernel in kernels:
            found += [SumsRoute(kernel, is_automatic=not found)] * (rules.is_exact or not found)
    yield from found


@dataclass(frozen=True)
class OrdinaryRoute(Route):
    """Level 1, and the gradients: another family's route, on rounded operands."""

    inner: Route

    @property
    def settings(self) -> Mapping[str, int]:
        return self.inner.settings

    def add(self, draft: Draft, task: AnyTask) -> None:
        inner = _ordinary_task(draft, task)
        self.inner.add(draft, inner)
        if inner.output != task.output:
            _add_output(draft, task, inner.output)


@dataclass(frozen=True)
class SumsRoute(Route):
    """Levels 2 and 3."""

    kernel: MmaSpec | SimtSpec | DirectSpec

    def add(self, draft: Draft, task: Task) -> None:
        kernel, problem, rounded = self.kernel, task.problem, _rounded(task)
        channels, chunk, operand = problem.c_per_group, rounded.rules.chunk, kernel.real
        padding = Padding(channels, channels, operand.vector if isinstance(kernel, SimtSpec) else 1)
        if isinstance(kernel, MmaSpec):
            chunk = _chunk_for_tensor_cores(problem, rounded.rules)
            operand, padding = DType.F32, Padding(channels, chunk, kernel.channels)
            channels, chunk = padding.padded_channels, padding.padded_chunk

        width = padding.padded_channels
        x = draft.temporary(task.x.name, operand, (*task.x.shape[:3], problem.groups * width))
        w = draft.temporary(task.w.name, operand, (*task.w.shape[:3], width))
        if isinstance(kernel, DirectSpec):
            k, _, s, c = w.shape
            w = w.restrided(w.shape, (1, s * c * k, c * k, k))
        sums = draft.temporary("sums", kernel.real, task.y.shape)
        add_rounding(draft, task.x, x, Stage.INPUT, rounded, padding=padding)
        _add_weight(draft, task, w, padding)
        add_sums(draft, kernel, replace(task, x=x, w=w, y=sums), rounded, channels, chunk)
        _add_output(draft, task, sums)


def _rounded(task: AnyTask) -> Rounded:
    assert isinstance(task.arithmetic, Rounded)
    return task.arithmetic


def _suits_level_1(task: Task, rules: Arithmetic) -> bool:
    """For small groups, the ordinary kernels would copy the rounded operands once more."""
    problem = task.problem
    joined = joined_groups(problem.c_per_group, problem.k_per_group, problem.groups, problem.dtype)
    is_dense = not problem.is_depthwise and joined == 1
    return is_dense and not rules.rounds(*_INNER) and Stage.ACCUMULATOR not in rules.wide


def _ordinary_task(draft: Draft, task: AnyTask) -> AnyTask:
    """Rounds the operands, and returns what is left to do.

    A gradient rounds its operand again, as forward rounded it, which saves keeping it.
    """
    rounded, plain = _rounded(task), replace(task, arithmetic=None)
    uncounted = replace(rounded, state=rounded.state._replace(counts=None))
    if not isinstance(plain, Task):
        return replace(plain, source=_round(draft, plain.source, Stage.GRAD, rounded))
    if plain.kind is Pass.FPROP:
        operands, x = (Stage.INPUT, Stage.WEIGHT), _round(draft, plain.x, Stage.INPUT, rounded)
        plain = replace(plain, x=x, w=draft.temporary(plain.w.name, plain.w.dtype, plain.w.shape))
        _add_weight(draft, task, plain.w)
        if rounded.rules.rounds(Stage.OUTPUT):
            sums = draft.temporary("sums", plain.y.dtype, plain.y.shape)
            plain = replace(plain, y=sums, epilogue=Epilogue())
    elif plain.kind is Pass.DGRAD:
        operands, y = (Stage.GRAD, Stage.WEIGHT), _round(draft, plain.y, Stage.GRAD, rounded)
        plain = replace(plain, y=y, w=_round(draft, plain.w, Stage.WEIGHT, uncounted))
    else:
        operands, y = (Stage.GRAD, Stage.INPUT), _round(draft, plain.y, Stage.GRAD, rounded)
        plain = replace(plain, y=y, x=_round(draft, plain.x, Stage.INPUT, uncounted))
    is_tf32 = plain.problem.dtype is DType.F32 and rounded.rules.fits_tf32.issuperset(operands)
    if is_tf32 and draft.info.arch.number >= 80:
        return replace(plain, problem=replace(plain.problem, dtype=DType.TF32))
    return plain


def _round(draft: Draft, view: View, stage: Stage, rounded: Rounded) -> View:
    """An operand for the ordinary kernels. The passes of a call share it."""
    if rounded.rules.rounds(stage) and (view, "rounded") not in draft.staged:
        target = draft.staged[view, "rounded"] = draft.temporary(view.name, view.dtype, view.shape)
        seen = [view.count * (one is stage is Stage.GRAD) for one in Stage]
        add_rounding(draft, view, target, stage, rounded, seen=seen)
    return draft.staged.get((view, "rounded"), view)


def _add_weight(draft: Draft, task: AnyTask, target: View, padding: Padding | None = None) -> None:
    """Every forward plan has this launch, so it is the one that counts the values seen."""
    assert isinstance(task, Task)
    problem, rounded = task.problem, _rounded(task)
    sizes = task.x.count, task.w.count, task.y.count, problem.taps, problem.c_per_group
    seen = rounded.rules.seen(*sizes)
    add_rounding(draft, task.w, target, Stage.WEIGHT, rounded, padding=padding, seen=seen)


def _add_output(draft: Draft, task: AnyTask, sums: View) -> None:
    assert isinstance(task, Task)
    add_rounding(draft, sums, task.y, Stage.OUTPUT, _rounded(task), bias=task.epilogue.bias)


def _chunk_for_tensor_cores(problem: Problem, rules: Arithmetic) -> int:
    """0 if they will not do. They truncate as they add, so a sum must be exact or go unrounded."""
    chunk, run = rules.chunk, rules.exact_run
    if not rules.rounds(*_INNER):
        # Chunks then serve only to move each sum out of fp32 while it is still exact.
        chunk = min(problem.c_per_group, run or problem.c_per_group)
    is_sound = not rules.rounds(Stage.PARTIAL_SUM) if run is None else chunk <= run
    is_able = rules.fits_tf32 >= {Stage.INPUT, Stage.WEIGHT} and not rules.rounds(Stage.PRODUCT)
    is_wide_enough = problem.groups == 1 or problem.k_per_group >= _FEWEST_FOR_MMA
    return chunk if is_sound and is_able and chunk >= _SHORTEST_CHUNK and is_wide_enough else 0
