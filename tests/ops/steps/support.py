"""Calls of the step operators on small integers, and the check of each against float64."""

import torch

import cutlass_conv as cc
from cutlass_conv.ops.fused import wide_type
from cutlass_conv.ops.steps import CONVOLUTION_STEP, MOMENTS_STEP, MOST_OPERANDS, POINTWISE_STEP
from tests.support import few_sms


def last(shape, dtype=torch.float16, reach=2):
    """A channels-last tensor of integers."""
    values = torch.randint(-reach, reach + 1, (shape[0], *shape[2:], shape[1]))
    return values.to(dtype).movedim(-1, 1)


def blank(shape, dtype=torch.float16):
    return last(shape, dtype).fill_(torch.nan)


def _call(step, operands=(), **given):
    given |= {f"operand{i}": t for i, t in zip(range(MOST_OPERANDS), operands, strict=False)}
    return step, step.named(**dict.fromkeys(step.named._fields) | {"target": ""} | given)


def blank_moments(x):
    return torch.full((2, *x.shape[:2]), torch.nan, dtype=wide_type(x))


def convolution(x, weight, shape, moment_groups=0, **given):
    ones, zeros, out = [1] * (x.dim() - 2), [0] * (x.dim() - 2), blank(shape, x.dtype)
    defaults = {"stride": ones, "padding": zeros, "dilation": ones, "output_padding": zeros}
    defaults |= {"transposed": False, "groups": 1, "diagonal": [], "activation": "none"}
    defaults |= {"negative_slope": 0.5, "expression": "", "constants": [], "out": out}
    defaults |= {"moments": blank_moments(out) if moment_groups else None}
    return _call(
        CONVOLUTION_STEP, input=x, weight=weight, moment_groups=moment_groups, **defaults | given
    )


def pointwise(x, expression="", **given):
    defaults = {name: [] for name in ("taps", "stride", "padding", "dilation", "constants")}
    defaults |= {"sampling": "same", "out": blank(x.shape, x.dtype)}
    return _call(POINTWISE_STEP, input=x, expression=expression, **defaults | given)


def moments(x, groups):
    return _call(MOMENTS_STEP, input=x, moments=blank_moments(x), groups=groups)


def _moved(tensor, device):
    if tensor.device == device:
        return tensor
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device
    ).copy_(tensor)


def assert_right(step, call, arch="sm_80", tolerance=0.0, sm_count=None, shuffle=None):
    """Returns the kernels that ran. Moments are held to those of the result as it was rounded."""
    expected = list(step.reference(call))
    with few_sms(sm_count, shuffle, arch) as device, cc.trace() as ran:
        there = step.map_tensors(call, lambda tensor: _moved(tensor, device))
        step.op(*there)
    for here, written in zip(step.written(call), step.written(there), strict=True):
        here.copy_(written)
    for found, wanted in zip(step.written(call), expected, strict=True):
        if found is not getattr(call, "moments", None):
            wanted = wanted.to(found.dtype)
            torch.testing.assert_close(
                found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True
            )
            continue
        x = getattr(call, "out", call.input).double()
        groups = getattr(call, "moment_groups", call.groups)
        variance, mean = torch.var_mean(x.reshape(len(x), groups, -1), 2, correction=0)
        wanted = torch.stack([mean, variance]).repeat_interleave(x.shape[1] // groups, 2)
        torch.testing.assert_close(found.double(), wanted, rtol=2e-5, atol=2e-5)
    return [launch.kernel for launch in ran.launches]
