"""wgrad sums dY on the way, so that the bias gradient needs no pass of its own."""

from dataclasses import replace

import pytest
import torch

import cutlass_conv as cc
from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.generator.arch import get_arch
from cutlass_conv.kernels.mma.spec import Iterator, implicit_gemm_kernels
from cutlass_conv.ops.context import override
from cutlass_conv.ops.convolution import BACKWARD
from cutlass_conv.ops.operator import OPERATORS
from cutlass_conv.planning.request import Options
from cutlass_conv.problem import DType, Pass
from cutlass_conv.tools.check.exactness import Case, fp32_as
from tests.support import assert_exact, few_sms, kernels

NHWC, NCHW = ("nhwc",) * 3, ("nchw",) * 3
DENSE = Case((3, 24, 17, 19), (200, 24, 3, 3), padding=(1, 1), layouts=NHWC)
MMA, WGMMA = "mma_wgrad_f16_32x128x32_4stage", "wgmma_wgrad_f16_64x192x64_pingpong"


@pytest.mark.parametrize("limit", [2**31, 100_000])
@pytest.mark.parametrize(
    ("arch", "kernel", "case"),
    [
        ("sm_80", MMA, DENSE),
        ("sm_80", MMA, Case((2, 28, 9, 9), (21, 4, 3, 3), groups=7)),  # one portion is left over
        ("sm_80", MMA, Case((2, 66, 9, 9), (70, 33, 1, 1), groups=2)),  # each group is padded
        ("sm_80", "mma_wgrad_f16_stem", Case((2, 3, 30, 33), (70, 3, 9, 9))),
        ("sm_80", "depthwise_wgrad_f16", Case((3, 44, 30, 33), (44, 1, 9, 9), groups=44)),
        ("sm_90", "wgmma_wgrad_f16_stem", Case((2, 3, 30, 33), (70, 3, 9, 9))),
        ("sm_90", WGMMA, DENSE),
        ("sm_90", WGMMA, Case((3, 72, 8, 16), (136, 72, 1, 1), layouts=NCHW)),
    ],
)
def test_only_wgrad_reads_the_gradient(arch, kernel, case, limit):
    with override(Options(frozenset([kernel]), max_bytes=limit)), few_sms(4, 1, arch) as device:
        ran = kernels(assert_exact(case, device, ["grad_weight", "grad_bias"]))
    assert kernel in ran
    assert "reduce_f16_to_f32" not in ran


def upsampling(input, k, taps, stride, padding=0, output_padding=0, groups=1, **more):
    axes = len(input) - 2
    return Case(
        input,
        (input[1], k // groups, *[taps] * axes),
        stride=(stride,) * axes,
        padding=(padding,) * axes,
        output_padding=(output_padding,) * axes,
        groups=groups,
        transposed=True,
        **more,
    )


def own_passes(case, arch, options):
    """Runs wgrad and the bias gradient. Counts the launches that read dY only to sum it."""
    with override(options), few_sms(4, 1, arch) as device:
        ran = kernels(assert_exact(case, device, ["grad_weight", "grad_bias"]))
    assert options.pinned <= set(ran)
    if case.dtype is DType.F16:
        return ran.count("reduce_f16_to_f32")
    return sum(name.startswith("reduce") for name in ran) - 2  # those of the partial sums


@pytest.mark.parametrize("limit", [2**31, 40_000])
@pytest.mark.parametrize(("arch", "kernel"), [("sm_80", MMA), ("sm_90", WGMMA)])
@pytest.mark.parametrize(
    ("case", "passes"),
    [
        (upsampling((2, 72, 9, 11), 136, 2, 2, layouts=NHWC), 0),
        (upsampling((2, 200, 9, 11), 21, 4, 2, 1), 0),
        (upsampling((2, 24, 9, 11), 40, 3, 2, 1, 1, layouts=NHWC), 0),
        (upsampling((2, 24, 9, 11), 40, 3, 2, 2, layouts=NHWC), 0),
        (upsampling((2, 24, 9, 11), 40, 3, 1, 2, dilation=(2, 2)), 0),
        (upsampling((2, 32, 150), 16, 16, 8, 4), 0),
        (upsampling((1, 24, 3, 4, 5), 8, 2, 2, layouts=NHWC), 0),  # over patches
        (upsampling((1, 24, 3, 4, 5), 6, 2, 2), 0),
        (upsampling((2, 24, 2, 2), 40, 4, 2), 1),  # most of it is border
        (upsampling((2, 24, 9, 11), 40, 1, 2, 0, 1), 1),  # no tap reaches every other one
        (upsampling((2, 24, 9, 11), 40, 3, 2, 2, 1, dilation=(2, 2)), 1),
        (upsampling((1, 24, 3, 4, 5), 8, 2, 2, 0, 1, layouts=NHWC), 1),
        (upsampling((1, 24, 3, 4, 5), 8, 1, 2), 1),
    ],
)
def test_a_transposed_layer_sums_the_taps_of_one_stride(arch, kernel, case, passes, limit):
    assert min(1, own_passes(case, arch, Options(frozenset([kernel]), max_bytes=limit))) == passes


@pytest.mark.parametrize(("arch", "kernel"), [("sm_80", MMA), ("sm_90", WGMMA)])
@pytest.mark.parametrize(
    ("case", "borders"),
    [
        (upsampling((2, 32, 150), 21, 16, 8, layouts=NCHW), 1),
        (upsampling((9, 24, 17, 19), 40, 3, 2), 2),
        (upsampling((2, 24, 17, 19), 40, 5, 2, 1), 2),
    ],
)
def test_only_the_border_that_those_taps_miss_is_read_again(arch, kernel, case, borders):
    options = Options(frozenset([kernel]))
    assert own_passes(case, arch, options) == borders
    (x, w, dy, _), info = case.operands("meta"), DeviceInfo.typical(get_arch(arch))
    with override(options):
        plan = OPERATORS[BACKWARD].plan(info, dy, x, w, *case.geometry, [False, True, True], "")
    read = sum(step.work.bytes for step in plan.steps if step.kernel.name == "reduce_f16_to_f32")
    assert 0 < read < dy.nbytes / 4


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        ("mma_wgrad_f16_stem", upsampling((2, 24, 9, 11), 3, 4, 2, 1)),
        ("depthwise_wgrad_f16", upsampling((2, 24, 9, 11), 24, 4, 2, 1, groups=24)),
        # The planner leaves out the frames that the stride skips.
        (MMA, Case((1, 8, 3, 5, 4), (8, 33, 1, 3, 1), (3, 1, 1), (0, 1, 0), transposed=True)),
    ],
)
def test_transposed_layers_that_keep_their_own_pass(kernel, case):
    assert own_passes(case, "sm_80", Options(frozenset([kernel]))) == 1


@pytest.mark.parametrize(("padding", "passes"), [(1, 0), (0, 1)])
def test_a_transposed_layer_with_groups(padding, passes):
    case = upsampling((2, 28, 40), 21, 4, 2, padding, groups=7)
    assert own_passes(case, "sm_80", Options(frozenset([MMA]))) == passes


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        ("sm_80", DType.F32),
        ("sm_80", DType.F64),
        pytest.param("sm_75", DType.F16, marks=pytest.mark.slow),
        pytest.param("sm_75", DType.F32, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("case", [DENSE, upsampling((2, 72, 5, 6), 41, 4, 2, 1)])
def test_cuda_cores_and_turing_sum_it_too(arch, dtype, case):
    assert own_passes(replace(case, dtype=dtype), arch, Options()) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_80", DType.F16), ("sm_80", DType.TF32), ("sm_75", DType.F16)]
)
def test_the_warps_of_every_tile_share_out_the_sums(arch, dtype):
    cases = DENSE, upsampling((2, 200, 5, 6), 72, 4, 2, 1), upsampling((2, 8, 5, 6), 72, 2, 2)
    for kernel in implicit_gemm_kernels(get_arch(arch), dtype, Pass.WGRAD):
        for case in cases * (kernel.iterator is Iterator.OPTIMIZED):
            options = Options(frozenset([kernel.name]))
            assert own_passes(replace(case, dtype=dtype), arch, options) == 0


@pytest.mark.parametrize("transposed", [False, True])
def test_a_long_sum_on_cuda_cores_loses_little_and_keeps_an_infinity(transposed):
    x, w, dy = torch.ones(2, 8, 96, 96), torch.ones(8, 8, 1, 1), torch.full((2, 8, 96, 96), 0.1)
    dy[0, 3, 5, 5] = torch.inf
    with fp32_as(DType.F32), few_sms(1, None, "sm_80") as device:
        geometry = [1, 1], [0, 0], [1, 1], transposed, [0, 0], 1
        tensors = (t.to(device) for t in (dy, x, w))
        *_, db = cc.convolution_backward(*tensors, [8], *geometry, [False, True, True])
    torch.testing.assert_close(db.cpu().double(), dy.double().sum((0, 2, 3)), rtol=3e-7, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
def test_tf32_does_not_round_the_bias_gradient(device, transposed):
    x, w = torch.randn(2, 8, 9, 9, device=device), torch.randn(24, 8, 1, 1, device=device)
    w = w.transpose(0, 1).contiguous() if transposed else w
    dy = (torch.arange(24.0, device=device) + 1 + 2**-12).view(24, 1, 1).repeat(2, 1, 9, 9)
    with fp32_as(DType.TF32), cc.trace() as ran:
        geometry = [1, 1], [0, 0], [1, 1], transposed, [0, 0], 1
        *_, db = cc.convolution_backward(dy, x, w, [24], *geometry, [False, True, True])
    assert torch.equal(db, dy.sum((0, 2, 3)))
    assert sum(name.startswith("reduce") for name in kernels(ran)) == 2


@pytest.mark.parametrize(("arch", "kernel"), [("sm_80", MMA), ("sm_90", WGMMA)])
def test_an_infinity_stays_in_its_channel(arch, kernel):
    x, w, dy, _ = DENSE.operands("cpu")
    dy[1, 5, 3, 3], dy[2, 150, 0, 0] = torch.inf, torch.nan
    with override(Options(frozenset([kernel]))), few_sms(4, None, arch) as device:
        tensors = (t.to(device) for t in (dy, x, w))
        *_, db = cc.convolution_backward(*tensors, [200], *DENSE.geometry, [False, True, True])
    torch.testing.assert_close(db.cpu(), dy.float().sum((0, 2, 3)).half(), equal_nan=True)
