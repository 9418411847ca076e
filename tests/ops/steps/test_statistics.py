"""What training asks of the steps: a batch's moments, and the sums of a norm's backward pass."""

import pytest
import torch

from cutlass_conv.ops.context import override
from cutlass_conv.planning.request import Options
from tests.ops.steps.support import (
    assert_right,
    blank_moments,
    convolution,
    gradient_sums,
    last,
    moments,
)
from tests.ops.steps.test_convolution import assert_in_epilogue, either_family, measured, on

pytestmark = pytest.mark.slow  # each epilogue is a build
# The gradient through an add and a ReLU.
MASKED = {"expression": "1;gt t0 c0;where v0 y c0;return v1", "constants": [0.0]}


def batch(channels, dtype=torch.float32):
    running = {name: torch.rand(channels).to(dtype) for name in ("running_mean", "running_var")}
    return running | {
        "moments": blank_moments(torch.empty(1, channels)),
        "eps": 1e-3,
        "momentum": 0.25,
    }


def is_in_epilogue(ran):
    return not any(name.startswith("measure") for name in ran)


@either_family
@pytest.mark.parametrize("limit", [2**31, 30000])
@pytest.mark.parametrize(
    "shape", [(9, 16, 7, 7), (2, 16, 50, 30), (3, 16, 333), (2, 16, 3, 9, 10)], ids=str
)
def test_a_batchs_moments_come_from_the_epilogue(arch, shape, limit):
    with on(arch, "fprop", "fprop3d", max_bytes=limit):
        assert_in_epilogue(assert_right(*measured(shape, 24, 24, **batch(24)), arch, shuffle=1))


@pytest.mark.parametrize("limit", [2**31, 4096])
@pytest.mark.parametrize("running", [torch.float32, torch.float16])
def test_a_batchs_moments_in_a_pass(running, limit):
    with override(Options(max_bytes=limit)):
        assert_right(*moments(last((5, 20, 30, 30)) + 2000, 20, **batch(20, running)))


@pytest.mark.parametrize(
    ("shape", "groups", "is_batch", "vectors"),
    [
        ((5, 20, 9, 11), 20, True, torch.float32),
        ((5, 24, 9, 11), 24, True, torch.float16),
        ((3, 24, 9, 11), 4, False, torch.float16),
        ((1, 24, 40), 24, False, torch.float32),
        ((2, 200, 3, 4, 5), 2, False, torch.float32),
        ((1, 640, 90, 80), 1, False, torch.float32),  # which is merged in two launches
    ],
)
def test_gradient_sums_in_a_pass(shape, groups, is_batch, vectors):
    ran = assert_right(
        *moments(last(shape), groups, **gradient_sums(last(shape) + 20, groups, is_batch, vectors))
    )
    assert sum(name.startswith("merge_gradients") for name in ran) == 1 + (shape[1] == 640)


def masked_dgrad(shape, groups, is_batch, stride=1):
    """With three whole operands: a skip connection's gradient, the mask, and the norm's input."""
    axes = len(shape) - 2
    dy = last((shape[0], 16, *((n - 1) // stride + 1 for n in shape[2:])))
    given = {"transposed": True, "padding": [1] * axes, "stride": [stride] * axes}
    given |= {"residual": last(shape), "operands": [last(shape)], **MASKED}
    given |= gradient_sums(last(shape) + 20, groups, is_batch)
    return convolution(dy, last((16, shape[1], *[3] * axes), reach=1), shape, **given)


@either_family
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("groups", "is_batch"), [(72, True), (9, False)])
def test_gradient_sums_come_from_the_epilogue_of_dgrad(arch, groups, is_batch, stride):
    with on(arch, "dgrad", "strided_dgrad"):
        step, call = masked_dgrad((3, 72, 19, 21), groups, is_batch, stride)
        assert is_in_epilogue(assert_right(step, call, arch, sm_count=2, shuffle=1))


@pytest.mark.parametrize("tile", ["128x256x64_cooperative", "128x128x64_pingpong"])
def test_three_whole_operands_in_buffers_that_are_used_again(tile):
    with override(Options(frozenset([f"wgmma_dgrad_f16_{tile}"]))):
        step, call = masked_dgrad((3, 264, 15, 14), 264, True)
        assert is_in_epilogue(assert_right(step, call, "sm_90", sm_count=2, shuffle=2))


def test_a_depthwise_dgrad_whose_mask_is_the_norms_input():
    x, w = last((3, 48, 30, 23)), last((48, 1, 3, 3)).contiguous()
    given = {
        "transposed": True,
        "groups": 48,
        "padding": [1, 1],
        "operands": [x],
        "norm_operand": 0,
    }
    step, call = convolution(
        last(x.shape), w, x.shape, **given, **MASKED, **gradient_sums(x, 48, True)
    )
    with override(Options(frozenset(["depthwise_dgrad_f16_3x3"]))):
        assert is_in_epilogue(assert_right(step, call))
