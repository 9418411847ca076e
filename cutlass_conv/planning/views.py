"""Strided tensors as plain data."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from cutlass_conv.devices.base import Access, Buffer
from cutlass_conv.problem import DType

# No kernel asks more of an address than this, so a plan depends on addresses only modulo it.
ALIGNMENT = 16


@dataclass(frozen=True, init=False)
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

    def __init__(
        self,
        name: str,
        slot: int,
        dtype: DType,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int = 0,
        skew: int = 0,
    ) -> None:
        """By hand, since a plan makes hundreds."""
        if 1 in shape:  # the stride of such an axis means nothing, and must not reach a kernel
            strides = tuple([0 if n == 1 else s for n, s in zip(shape, strides, strict=True)])
        count, last = math.prod(shape), sum(map(operator.mul, shape, strides)) - sum(strides)
        vars(self).update(name=name, slot=slot, dtype=dtype, shape=shape, strides=strides)
        vars(self).update(
            offset=offset, skew=skew, count=count, span=count and (last + 1) * dtype.size
        )

    @property
    def is_broadcast(self) -> bool:
        return any(n > 1 and s == 0 for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def has_adjacent_channels(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == 1

    @property
    def pixel_stride(self) -> int:
        """From one pixel of an activation to the next in its image, or 0 if it has only one."""
        return next(filter(None, self.strides[-2:0:-1]), 0)

    def is_aligned(self, elements: int, axis: int = -1) -> bool:
        """Whether `axis` can be walked in aligned runs of so many adjacent elements."""
        steps = list(self.strides)
        steps[axis] = self.shape[axis]
        return (
            (self.shape[axis] == 1 or self.strides[axis] == 1)
            and (self.skew + self.offset) % (elements * self.dtype.size) == 0
            and math.gcd(*steps) % elements == 0
        )

    def flat_stride(self, first: int, last: int) -> int | None:
        """The one stride that walks axes `first` to `last` in order, if there is one."""
        axes = [i for i in range(first, last % len(self.shape) + 1) if self.shape[i] != 1]
        for outer, inner in pairwise(axes):
            if self.strides[outer] != self.shape[inner] * self.strides[inner]:
                return None
        return self.strides[axes[-1]] if axes else 0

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
        layout = tuple(shape), tuple(strides)
        return View(self.name, self.slot, self.dtype, *layout, self.offset, self.skew)

    def read(self) -> Buffer:
        return Buffer(self.slot, self.offset, self.span, Access.READ)

    def written(self) -> Buffer:
        return Buffer(self.slot, self.offset, self.span, Access.UPDATE)


def packed_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([math.prod(shape[i + 1 :]) for i in range(len(shape))])
