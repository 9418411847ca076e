"""One convolution as plain data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field
from enum import Enum
from typing import Any

from cutlass_conv.values import derived, value

Pair = tuple[int, int]


class Pass(Enum):
    FPROP = "fprop"
    DGRAD = "dgrad"
    WGRAD = "wgrad"

    __hash__ = object.__hash__  # `Enum`'s own is slow, and planning hashes many


class DType(Enum):
    """How operands are stored and multiplied. TF32 is stored as fp32."""

    F16 = "f16"
    BF16 = "bf16"
    TF32 = "tf32"
    F32 = "f32"
    F64 = "f64"
    # Operands of the inference layers in `quant`, which have kernels of their own.
    S8 = "s8"
    E4M3 = "e4m3"
    BOOL = "bool"  # only as an operand of an epilogue

    __hash__ = object.__hash__

    def __init__(self, value: str) -> None:
        self.size = {"f16": 2, "bf16": 2, "tf32": 4, "f32": 4, "f64": 8}.get(value, 1)
        self.vector = 16 // self.size  # elements in a 16-byte access

    @property
    def storage(self) -> DType:
        return DType.F32 if self is DType.TF32 else self

    @property
    def accumulator(self) -> DType:
        return DType.F64 if self is DType.F64 else DType.F32


class Activation(Enum):
    """The activations that `fused_conv2d` takes by name."""

    NONE = "none"
    RELU = "relu"
    RELU6 = "relu6"
    LEAKY_RELU = "leaky_relu"
    SILU = "silu"
    GELU = "gelu"
    HARDSWISH = "hardswish"

    __hash__ = object.__hash__


@value
class Axis:
    """One spatial axis: output `o` and tap `t` meet input `o * stride - pad + t * dilation`.

    Inputs outside `range(size)` are zero. The padding after the input is implied by `out`, so it
    may differ from `pad`.
    """

    size: int
    out: int
    taps: int
    stride: int = 1
    pad: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        """Inputs from the first tap to the last, both included."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_pointwise(self) -> bool:
        """Whether each output reads the input at its own place, and no other."""
        return (self.taps, self.stride, self.pad, self.size) == (1, 1, 0, self.out)

    def reversed(self) -> Axis:
        """A unit-stride dgrad's view of dY: the same window, with the taps in reverse order."""
        return Axis(self.out, self.size, self.taps, 1, self.reach - 1 - self.pad, self.dilation)


ONE_PIXEL = Axis(1, 1, 1)


@value
class Problem:
    """Y[n, p, q, k] = sum of X[n, h, w, c] * W[k, r, s, c] over r, s and the c of k's group.

    All three passes, and a transposed convolution, are described from this forward view. In 3D, X
    has a depth axis D before H, Y has Z and W has T. A 1D problem is a 2D one of height one.
    """

    n: int
    c: int
    k: int
    axes: tuple[Axis, ...]  # the spatial ones, slowest first
    groups: int = 1
    dtype: DType = DType.F16
    c_per_group: int = field(init=False, compare=False, repr=False)
    k_per_group: int = field(init=False, compare=False, repr=False)
    rank: int = field(init=False, compare=False, repr=False)
    taps: int = field(init=False, compare=False, repr=False)
    output_pixels: int = field(init=False, compare=False, repr=False)
    is_strided: bool = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        taps, pixels, is_strided = 1, self.n, False
        for axis in self.axes:
            taps, pixels = taps * axis.taps, pixels * axis.out
            is_strided = is_strided or axis.stride > 1
        made: Any = self  # which may still be written
        made.c_per_group, made.k_per_group = self.c // self.groups, self.k // self.groups
        made.rank, made.taps = len(self.axes), taps
        made.output_pixels, made.is_strided = pixels, is_strided

    def __hash__(self) -> int:
        return hash((self.c, self.k, self.output_pixels, self.taps))  # the axes' is slow

    @derived
    def input_pixels(self) -> int:
        return self.n * math.prod([axis.size for axis in self.axes])

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.c_per_group == 1

    @property
    def macs(self) -> int:
        """Multiply-accumulates in any one pass, padding included."""
        return self.output_pixels * self.k * self.c_per_group * self.taps

    @property
    def flops(self) -> int:
        return 2 * self.macs

    @property
    def fewest_bytes(self) -> int:
        """Bytes that a pass moves if it touches X, W and Y once each."""
        weights = self.k * self.c_per_group * self.taps
        elements = self.input_pixels * self.c + weights + self.output_pixels * self.k
        return elements * self.dtype.size


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return -(-a // b) * b


def per_axis(value: int | Sequence[int], name: str, axes: int = 2) -> tuple[int, ...]:
    """One value for each spatial axis. A number or a list of one applies to them all."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) == 1:
        return values * axes
    if len(values) != axes:
        raise RuntimeError(
            f"expected {name} to be a single integer or a list of {axes} values, got {list(values)}"
        )
    return values


def output_extent(size: int, taps: int, stride: int, total_pad: int, dilation: int) -> int:
    return (size + total_pad - dilation * (taps - 1) - 1) // stride + 1


def leaves_gaps(taps: int, stride: int, dilation: int) -> bool:
    """Whether some inputs between the windows of an axis meet no tap."""
    return taps < stride or math.gcd(stride, dilation) > 1


def output_size(
    input_size: Sequence[int],
    weight_size: Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
) -> tuple[int, ...]:
    """The shape of `conv2d`'s result for an NCHW (or CHW) input and a KCRS weight.

    >>> output_size((32, 64, 28, 28), (128, 64, 3, 3), stride=2, padding=1)
    (32, 128, 14, 14)
    """
    shapes = f"input {list(input_size)}, weight {list(weight_size)}"
    if len(input_size) not in (3, 4) or len(weight_size) != 4:
        raise RuntimeError(f"expected a 3D or 4D input and a 4D weight, got {shapes}")
    strides, dilations = per_axis(stride, "stride"), per_axis(dilation, "dilation")
    if isinstance(padding, str):
        before, after = named_padding(padding, weight_size[2:], strides, dilations)
    else:
        before = after = per_axis(padding, "padding")
    if min(*strides, *dilations) < 1 or min(before) < 0:
        raise RuntimeError(
            f"stride {strides} and dilation {dilations} must be positive, and padding {before} "
            f"must not be negative ({shapes})"
        )
    out = [
        output_extent(
            input_size[i - 2], weight_size[i + 2], strides[i], before[i] + after[i], dilations[i]
        )
        for i in range(2)
    ]
    if min(out) < 1:
        raise RuntimeError(f"the filter is larger than the padded input ({shapes})")
    return (*input_size[:-3], weight_size[0], *out)


def named_padding(
    name: str, taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The padding before and after each axis for "valid" or "same". An odd one out goes after."""
    if name not in ("valid", "same"):
        raise RuntimeError(f"invalid padding string {name!r}: use 'valid' or 'same'")
    if name == "same" and any(stride != 1 for stride in strides):
        raise RuntimeError(f"padding='same' is not supported with stride {list(strides)}")
    totals = [d * (t - 1) if name == "same" else 0 for t, d in zip(taps, dilations, strict=False)]
    return tuple(t // 2 for t in totals), tuple(t - t // 2 for t in totals)
