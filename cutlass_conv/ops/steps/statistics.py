"""The statistics that a step can take of a tensor: a norm's moments, or the sums for its gradient.

`moments` is 2 x N x C, or 2 x 1 x C for the whole batch, in at least fp32. It gets the mean and the
variance of each channel's group, or with `eps` the mean and 1 / sqrt(variance + eps).

With `norm_input`, the tensor is the gradient of a norm's output, and `moments` gets the slope and
the offset in that of the norm's input:

    gradient * gain * norm_rstd + (norm_input - norm_mean) * slope + offset
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_conv.ops.fused import wide_type
from cutlass_conv.ops.operator import Call, operand_view, view_of
from cutlass_conv.planning.request import GradientSums, Moments, Statistics


class Measures(NamedTuple):
    """A step's arguments for them: nine tensors, and three settings."""

    moments: Any = None
    running_mean: Any = None
    running_var: Any = None
    gain_gradient: Any = None
    bias_gradient: Any = None
    norm_input: Any = None
    norm_mean: Any = None
    norm_rstd: Any = None
    gain: Any = None
    moment_groups: int = 0
    eps: float | None = None
    momentum: float = 0.0


WRITTEN, _READ = Measures._fields[:5], Measures._fields[5:9]
# Parts of schemas.
TENSORS = ", ".join(
    [
        *(f"Tensor({letter}!)? {name}" for letter, name in zip("cdefg", WRITTEN, strict=True)),
        *(f"Tensor? {name}" for name in _READ),
    ]
)
SETTINGS = "int moment_groups, float? eps, float momentum"


def request_of(call: Call, shape: torch.Size) -> Statistics:
    """`shape` is that of the tensor that is measured."""
    output = view_of("moments", call._fields.index("moments"), call.moments, channels_last=False)
    if any(
        t is not None and not t.is_contiguous()
        for t in (call.norm_rstd, call.gain, *_written(call))
    ):
        raise RuntimeError("a norm's statistics, gain and their gradients must be contiguous")
    if call.norm_input is None:
        running = tuple(filter(None, (operand_view(call, name) for name in WRITTEN[1:3])))
        return Moments(output, call.moment_groups, call.eps, running, call.momentum)
    spread = call._replace(**{name: getattr(call, name).expand(shape) for name in _READ[1:3]})
    views = (operand_view(spread, name) for name in (*_READ, *WRITTEN[3:]))
    return GradientSums(output, call.moment_groups, *views)


def _written(call: Call) -> list[Tensor | None]:
    return [getattr(call, name) for name in WRITTEN]


def by_torch(call: Call, measured: Tensor) -> list[Tensor]:
    """The values of those of `WRITTEN` that the call has."""
    is_batch, groups = call.moments.shape[1] == 1, call.moment_groups
    found: tuple
    if call.norm_input is None:
        running = call.running_mean, call.running_var, call.momentum
        found = *norm_moments(measured, groups, is_batch, call.eps, *running), None, None
    else:
        given = (getattr(call, name) for name in _READ)
        both, *gradients = gradient_sums(measured, groups, *given)
        found = both, None, None, *gradients
    return [one for one, out in zip(found, _written(call), strict=True) if out is not None]


def moments(input: Tensor, groups: int, is_batch: bool = False) -> Tensor:
    n, c = input.shape[:2]
    if not input.numel():
        return input.new_zeros((2, 1 if is_batch else n, c))
    values = input.to(wide_type(input))
    grouped = (
        values.transpose(0, 1).reshape(1, groups, -1) if is_batch else values.reshape(n, groups, -1)
    )
    both = torch.stack([grouped.mean(2), grouped.var(2, correction=0)])
    return both.repeat_interleave(c // groups, 2)


def norm_moments(
    input: Tensor,
    groups: int,
    is_batch: bool,
    eps: float | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`moments`, and the new running statistics."""
    mean, variance = moments(input, groups, is_batch)
    both = torch.stack([mean, variance if eps is None else (variance + eps).rsqrt()])
    if running_mean is None or running_var is None:
        return both, None, None
    count = input.numel() // input.shape[1]
    pairs = (running_mean, mean[0]), (running_var, variance[0] * count / (count - 1))
    first, second = (
        (old.to(new.dtype) * (1 - momentum) + new * momentum).to(old.dtype) for old, new in pairs
    )
    return both, first, second


def gradient_sums(
    gradient: Tensor, groups: int, input: Tensor, mean: Tensor, rstd: Tensor, gain: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The slopes and the offsets, and the gradients of the gain and the bias."""
    (images, channels), wide = mean.shape[:2], gradient.to(mean.dtype)
    axes = [0] * (images == 1) + list(range(2, gradient.dim()))
    rstd = rstd.reshape(images, channels)
    products, sums = (t.sum(axes).reshape(images, channels) for t in (wide * (input - mean), wide))
    shares = torch.stack([products * rstd, sums])
    grouped = (shares if gain is None else shares * gain).unflatten(2, (groups, -1))
    means = (
        grouped.sum(3).repeat_interleave(channels // groups, 2)
        * (images * groups)
        / gradient.numel()
    )
    return -means * torch.stack([rstd * rstd, rstd]), shares[0].sum(0), shares[1].sum(0)
