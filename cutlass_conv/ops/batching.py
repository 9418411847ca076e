"""`vmap` rules. A mapped axis joins the batch where it can, and the groups otherwise."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cutlass_conv.ops.convolution import BACKWARD, FORWARD


def _fold(tensor: Tensor, mapped: int | None, size: int, axis: int) -> Tensor:
    """Make the mapped axis the slower half of `axis`. A tensor that has none is repeated."""
    if mapped is None:
        tensor, mapped = tensor.expand(size, *tensor.shape), 0
    return tensor.movedim(mapped, axis).flatten(axis, axis + 1)


def _unfold(tensor: Tensor, size: int, axis: int) -> Tensor:
    return tensor.unflatten(axis, (size, tensor.shape[axis] // size))


def forward(info: Any, dims: tuple, *args: Any) -> tuple[Tensor, int]:
    size, (x, w, bias) = info.batch_size, args[:3]
    if dims[1] is None and dims[2] is None:
        return _unfold(FORWARD(_fold(x, dims[0], size, 0), *args[1:]), size, 0), 0
    x, w = _fold(x, dims[0], size, 1), _fold(w, dims[1], size, 0)
    bias = None if bias is None else _fold(bias, dims[2], size, 0)
    return _unfold(FORWARD(x, w, bias, *args[3:8], args[8] * size, args[9]), size, 1), 1


def backward(info: Any, dims: tuple, *args: Any) -> tuple[tuple, tuple]:
    size, (grad, x, w), groups, mask = info.batch_size, args[:3], args[8], args[9]
    axis = 0 if dims[2] is None and not (mask[1] or mask[2]) else 1
    grad, x = _fold(grad, dims[0], size, axis), _fold(x, dims[1], size, axis)
    if axis == 1:
        w, groups = _fold(w, dims[2], size, 0), groups * size
    results = BACKWARD(grad, x, w, *args[3:8], groups, *args[9:])
    axes = tuple(a if kept else None for a, kept in zip((axis, 0, 0), mask, strict=True))
    pairs = zip(results, axes, strict=True)
    return tuple(t if a is None else _unfold(t, size, a) for t, a in pairs), axes


def one_by_one(op: Any, info: Any, dims: tuple, *args: Any) -> tuple[Any, int]:
    """The rule for an operator that has no better one."""
    mapped = list(zip(args, dims, strict=True))
    results = [
        op(*(arg.select(dim, i) if isinstance(dim, int) else arg for arg, dim in mapped))
        for i in range(info.batch_size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), 0
