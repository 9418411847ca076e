"""Convolutions of small integers. Every sum is exact, so kernels must equal float64 bit for bit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from cutlass_conv.ops.context import Trace, strict, trace
from cutlass_conv.ops.functional import convolution, convolution_backward
from cutlass_conv.ops.geometry import Geometry, output_shape
from cutlass_conv.ops.operator import DTYPES
from cutlass_conv.problem import DType, Pair

RESULTS = ("output", "grad_input", "grad_weight", "grad_bias")
LAYOUTS = ("nchw", "nhwc", "offset", "sliced", "cropped", "stepped", "swapped")
TORCH_TYPES = {ours: theirs for theirs, ours in DTYPES.items()} | {DType.TF32: torch.float32}


@dataclass(frozen=True)
class Case:
    input: tuple[int, int, int, int]  # NCHW
    weight: tuple[int, int, int, int]  # as PyTorch shapes it
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    dtype: DType = DType.F16
    layouts: tuple[str, str, str] = ("nhwc", "nhwc", "nhwc")  # of input, weight and grad_output
    bias: bool = True
    transposed: bool = False
    output_padding: Pair = (0, 0)

    @property
    def geometry(self) -> Geometry:
        return Geometry(
            self.stride,
            self.padding,
            self.dilation,
            self.transposed,
            self.output_padding,
            self.groups,
        )

    def operands(self, device: torch.device | str) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Input, weight, grad_output and bias: the same values on every call."""
        generator = torch.Generator().manual_seed(0)

        def draw(shape: Sequence[int]) -> Tensor:
            values = torch.randint(-2, 3, tuple(shape), generator=generator)
            return values.to(device, TORCH_TYPES[self.dtype])

        x, w = draw(self.input), draw(self.weight)
        dy = draw(output_shape(x, w, self.geometry))
        x, w, dy = map(laid_out, (x, w, dy), self.layouts)
        return x, w, dy, draw(dy.shape[1:2]) if self.bias else None


def laid_out(values: Tensor, layout: str) -> Tensor:
    """The same values in one of `LAYOUTS`. Any memory around them holds NaN."""
    n, c, h, w = values.shape

    def nhwc(*shape: int) -> Tensor:
        return values.new_full(shape, torch.nan).permute(0, 3, 1, 2)

    make = {
        "nchw": lambda: values.new_empty(values.shape),
        "nhwc": lambda: nhwc(n, h, w, c),
        "offset": lambda: nhwc(1, 1, 1, values.numel() + 1).as_strided(
            values.shape, (h * w * c, 1, w * c, c), 1
        ),
        "sliced": lambda: nhwc(n, h, w, c + 16)[:, 8:-8],
        "cropped": lambda: nhwc(n, h + 2, w + 3, c)[:, :, 1:-1, 2:-1],
        "stepped": lambda: nhwc(2 * n, h, 2 * w, c)[::2, :, :, ::2],
        "swapped": lambda: nhwc(n, w, h, c).transpose(2, 3),
    }
    return make[layout]().copy_(values)


@contextmanager
def fp32_as(dtype: DType) -> Iterator[None]:
    """Set PyTorch's cuDNN switch so that fp32 tensors are multiplied as `dtype`."""
    conv = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, conv.fp32_precision = conv.fp32_precision, "tf32" if dtype is DType.TF32 else "ieee"
    try:
        yield
    finally:
        conv.fp32_precision = before


def run_case(
    case: Case, device: torch.device | str, results: Sequence[str] = RESULTS
) -> tuple[dict[str, Tensor], Trace]:
    """The named results from our kernels, and what was launched for them."""
    x, w, dy, bias = case.operands(device)
    mask = [name in results for name in RESULTS[1:]]
    with strict(), fp32_as(case.dtype), trace() as ran:
        output = convolution(x, w, bias, *case.geometry) if "output" in results else None
        values = output, *convolution_backward(dy, x, w, None, *case.geometry, mask)
    return {name: t for name, t in zip(RESULTS, values, strict=True) if t is not None}, ran


def mismatches(case: Case, found: dict[str, Tensor]) -> list[str]:
    """A line for each result that is not float64's, rounded once."""
    x, w, dy, bias = (t if t is None else t.double().contiguous() for t in case.operands("cpu"))
    aten, geometry = torch.ops.aten, case.geometry
    assert dy is not None
    exact = (
        aten.convolution(x, w, bias, *geometry),
        *aten.convolution_backward(dy, x, w, dy.shape[1:2], *geometry, [True] * 3),
    )
    lines = []
    for name, tensor in found.items():
        ours, expected = tensor.cpu(), exact[RESULTS.index(name)].to(TORCH_TYPES[case.dtype])
        if (ours.shape, ours.dtype) != (expected.shape, expected.dtype):
            lines.append(f"{name} is {ours.dtype} {list(ours.shape)}, not {list(expected.shape)}")
        elif len(wrong := (ours != expected).nonzero()):
            first = tuple(wrong[0].tolist())
            lines.append(
                f"{name}: {len(wrong)} of {ours.numel()} values differ, first at {first}: "
                f"{ours[first].item()} for {expected[first].item()}"
            )
    return lines
