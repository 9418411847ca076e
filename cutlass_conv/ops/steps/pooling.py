"""Max-pooling on PyTorch, with the tap that won in place of PyTorch's index into the image.

A tap's number is small enough for the tensor's own type, where an index takes eight bytes. `window`
is the taps, stride, padding and dilation, each for every axis.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

MOST_TAPS = 256  # which bfloat16 can count
_POOLS: dict[int, Any] = {2: F.max_pool2d_with_indices, 3: F.max_pool3d_with_indices}


def _axes(window: Sequence, pooled: Tensor) -> Iterator[tuple[int, int, Tensor]]:
    """From the fastest: each one's taps and dilation, and where its windows start."""
    axes = list(zip(pooled.shape[2:], *window, strict=True))
    for i, (out, taps, stride, pad, dilation) in enumerate(reversed(axes)):
        starts = torch.arange(out, device=pooled.device) * stride - pad
        yield taps, dilation, starts.view(-1, *[1] * i)


def argmax_pool(
    input: Tensor, sides: Sequence[int], *window: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The maxima, with these sides, and the winners."""
    both = _POOLS[len(sides)](input, *window, ceil_mode=True)
    largest, index = (one[(..., *map(slice, sides))] for one in both)
    winners, unit = torch.zeros_like(index), 1
    for size, (taps, dilation, starts) in zip(
        input.shape[:1:-1], _axes(window, index), strict=True
    ):
        winners += (index % size - starts) // dilation * unit
        index, unit = index // size, unit * taps
    return largest, winners.to(input.dtype)


def unpool(
    gradient: Tensor, winners: Tensor, sides: Sequence[int], *window: Sequence[int]
) -> Tensor:
    tap, unit = winners.long(), 1
    index = torch.zeros_like(tap)
    for size, (taps, dilation, starts) in zip(reversed(sides), _axes(window, tap), strict=True):
        index += (starts + tap % taps * dilation).clamp(0, size - 1) * unit
        tap, unit = tap // taps, unit * size
    zeros = gradient.new_zeros(*gradient.shape[:2], math.prod(sides))
    return zeros.scatter_add(2, index.flatten(2), gradient.flatten(2)).unflatten(2, sides)
