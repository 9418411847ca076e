"""Strided tensors as plain data."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import field
from itertools import accumulate
from typing import Any

from cutlass_conv.devices.base import Access, Buffer
from cutlass_conv.problem import DType
from cutlass_conv.values import derived, value

# No kernel asks more of an address than this, so a plan depends on addresses only modulo it.
ALIGNMENT = 16


@value
class View:
    """Elements of a call's `slot`-th tensor. Activations are N[D]HWC, and filters K[T]RSC."""

    name: str
    slot: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    offset: int = 0  # in bytes, from the slot's address
    skew: int = 0  # that address, modulo ALIGNMENT
    count: int = field(init=False, compare=False, repr=False)
    # Bytes from the first element to the end of the last.
    span: int = field(init=False, compare=False, repr=False)
    has_adjacent_channels: bool = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        made: Any = self  # which may still be written
        shape, strides, dtype = self.shape, self.strides, self.dtype
        if 1 in shape:  # the stride of such an axis means nothing, and must not reach a kernel
            strides = tuple([0 if n == 1 else s for n, s in zip(shape, strides, strict=True)])
            made.strides = strides
        count, last = math.prod(shape), sum(map(operator.mul, shape, strides)) - sum(strides)
        made.count, made.span = count, count and (last + 1) * dtype.size
        made.has_adjacent_channels = not shape or shape[-1] == 1 or strides[-1] == 1

    @derived
    def is_broadcast(self) -> bool:
        return any(n > 1 and s == 0 for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def is_ragged(self) -> bool:
        """Whether its channels are adjacent, but not in aligned runs of 16 bytes."""
        return self.has_adjacent_channels and not self.is_aligned(self.dtype.vector)

    @property
    def pixel_stride(self) -> int:
        """From one pixel of an activation to the next in its image, or 0 if it has only one."""
        return next(filter(None, self.strides[-2:0:-1]), 0)

    def is_aligned(self, elements: int, axis: int = -1) -> bool:
        """Whether `axis` can be walked in aligned runs of so many adjacent elements."""
        run = self._channel_run if axis == -1 else self._run_along(axis)
        return run is not None and run % (elements * self.dtype.size) == 0

    @derived
    def _channel_run(self) -> int | None:
        return self._run_along(-1)

    def _run_along(self, axis: int) -> int | None:
        """The bytes of the longest such run, or None if the axis has gaps."""
        if self.shape[axis] != 1 and self.strides[axis] != 1:
            return None
        steps = list(self.strides)
        steps[axis] = self.shape[axis]
        return math.gcd(math.gcd(*steps) * self.dtype.size, self.skew + self.offset)

    def flat_stride(self, first: int, last: int) -> int | None:
        """The one stride that walks axes `first` to `last` in order, if there is one."""
        step = reach = None
        for axis in range(last % len(self.shape), first - 1, -1):
            if (size := self.shape[axis]) != 1:
                if step is None:
                    step = self.strides[axis]
                elif self.strides[axis] != reach:
                    return None
                reach = size * self.strides[axis]
        return step or 0

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis] * self.dtype.size
        shape[axis], strides[axis] = count, strides[axis] * step
        return View(
            self.name, self.slot, self.dtype, tuple(shape), tuple(strides), offset, self.skew
        )

    def split(self, axis: int, parts: int) -> View:
        """`axis` as two: `parts` equal runs, and the place within a run."""
        axis %= len(self.shape)
        run, stride = self.shape[axis] // parts, self.strides[axis]
        return self.restrided(
            (*self.shape[:axis], parts, run, *self.shape[axis + 1 :]),
            (*self.strides[:axis], run * stride, stride, *self.strides[axis + 1 :]),
        )

    def restrided(self, shape: Sequence[int], strides: Sequence[int]) -> View:
        return View(
            self.name, self.slot, self.dtype, tuple(shape), tuple(strides), self.offset, self.skew
        )

    def read(self) -> Buffer:
        return Buffer(self.slot, self.offset, self.span, Access.READ)

    def written(self) -> Buffer:
        return Buffer(self.slot, self.offset, self.span, Access.UPDATE)


def packed_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(accumulate(shape[:0:-1], operator.mul, initial=1))[::-1] if shape else ()
