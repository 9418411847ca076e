"""Running one chosen kernel on problems that reach its edges, and judging it against float64."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.generator.implicit_gemm import ImplicitGemmSpec
from cutlass_conv.generator.spec import KernelSpec
from cutlass_conv.ops.context import override
from cutlass_conv.ops.convolution import BACKWARD, FORWARD
from cutlass_conv.ops.operator import OPERATORS
from cutlass_conv.planning.plan import Plan
from cutlass_conv.planning.request import Options
from cutlass_conv.problem import DType
from cutlass_conv.tools.exactness import RESULTS, TORCH_TYPES, Case, fp32_as, mismatches, run_case
from cutlass_conv.tools.quantized_checks import is_quantized, quantized_failures

_NCHW = ("nchw",) * 3
# Unequal sides, asymmetric filters, and channel counts that end in a partial tile.
CASES = (
    Case((2, 136, 9, 17), (264, 136, 2, 3), padding=(1, 0)),
    Case((3, 72, 11, 8), (40, 72, 1, 1), layouts=("sliced", "nhwc", "nhwc")),
    Case((2, 136, 13, 10), (72, 136, 3, 2), (2, 3), (1, 1)),
    Case((1, 13, 12, 9), (21, 13, 3, 2), padding=(2, 1), dilation=(2, 3), layouts=_NCHW),
    Case((2, 16, 12, 11), (16, 16, 3, 3), (2, 2), (2, 2), (2, 3)),
    Case((2, 3, 23, 30), (72, 3, 7, 5), (2, 2), (3, 2), layouts=_NCHW),
    Case((2, 72, 7, 6), (72, 8, 3, 2), padding=(1, 1), groups=9),
    Case((2, 24, 5, 4), (24, 16, 3, 4), (2, 2), (1, 1), transposed=True, output_padding=(1, 0)),
    Case((2, 40, 15, 18), (40, 1, 3, 3), padding=(1, 1), groups=40),
    Case((1, 12, 17, 13), (24, 1, 7, 5), (2, 2), (3, 2), groups=12, layouts=_NCHW),
)
# Enough blocks to keep a whole GPU busy, which is when a race shows.
LARGE_CASES = (
    Case((24, 64, 28, 30), (136, 64, 3, 3), padding=(1, 1)),
    Case((24, 64, 56, 58), (72, 64, 3, 3), (2, 2), (1, 1)),
    Case((16, 3, 224, 200), (64, 3, 7, 7), (2, 2), (3, 3), layouts=_NCHW),
    Case((16, 96, 56, 50), (96, 1, 7, 7), padding=(3, 3), groups=96),
)


def check_kernel(
    spec: KernelSpec, device: torch.device, info: DeviceInfo, cases: tuple[Case, ...] = CASES
) -> tuple[int, list[str]]:
    """How many problems the kernel ran, and a line for each result that was wrong."""
    with override(Options(pinned=frozenset({spec.name}))):
        if is_quantized(spec):
            runs = list(quantized_failures(spec, device))
        else:
            runs = list(_failures(spec, device, info, cases))
    failures = [line for run in runs for line in run]
    return len(runs), failures if runs else ["no problem reached this kernel"]


def _failures(
    spec: KernelSpec, device: torch.device, info: DeviceInfo, cases: tuple[Case, ...]
) -> Iterator[list[str]]:
    for case, results in _reaching(spec, info, cases):
        found, ran = run_case(case, device, results)
        if any(launch.kernel == spec.name for launch in ran.launches):
            yield [f"{line}, for {case}" for line in mismatches(case, found)]


def _reaching(
    spec: KernelSpec, info: DeviceInfo, cases: tuple[Case, ...]
) -> Iterator[tuple[Case, list[str]]]:
    """The cases whose plans use the kernel, with just the results that it has a part in."""
    own = getattr(spec, "dtype", None)
    # A copy or a sum serves many types. Any one of them will do.
    for dtype in [own] if own in TORCH_TYPES else list(TORCH_TYPES):
        typed = [replace(case, dtype=dtype) for case in cases]
        uses = [(case, [r for r in RESULTS if _uses(spec, info, case, r)]) for case in typed]
        if reached := [(case, results) for case, results in uses if results]:
            yield from reached if own else reached[:2]
            return


def _uses(spec: KernelSpec, info: DeviceInfo, case: Case, result: str) -> bool:
    x, w, dy, bias = case.operands("meta")
    with fp32_as(case.dtype):
        if result == "output":
            plan = OPERATORS[FORWARD].plan(info, x, w, bias, *case.geometry, "")
        else:
            mask = [name == result for name in RESULTS[1:]]
            plan = OPERATORS[BACKWARD].plan(info, dy, x, w, *case.geometry, mask, "")
    return isinstance(plan, Plan) and spec in plan.kernels


def kind_of(spec: KernelSpec) -> tuple[object, ...]:
    """Kernels of one kind differ only in their tile, or in which 16-bit type they take."""
    dtype = getattr(spec, "dtype", None)
    kind = type(spec), getattr(spec, "kind", None), DType.F16 if dtype is DType.BF16 else dtype
    if isinstance(spec, ImplicitGemmSpec) and spec.dtype.size == 2:
        return (*kind, spec.iterator, spec.strided)
    return kind
