"""Pointwise passes and moments, in the simulator."""

import pytest
import torch

from cutlass_conv.ops.context import override
from cutlass_conv.planning.request import Options
from tests.ops.steps.support import assert_right, blank, last, moments, pointwise

SHAPES = [(2, 16, 5, 7), (3, 20, 33), (1, 24, 3, 4, 5), (1, 1048, 2, 3), (2, 3, 40, 9)]
AFFINE = "1;fma y t0 t1;relu v0;return v1 v0"
RMS = "1;mul y y;channel_sum v0;add v1 c0;rsqrt v2;mul y v3;return v4"


def held(shape, dtype=torch.float32):
    return last((*shape[:2], *[1] * (len(shape) - 2)), dtype)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("is_planar", [False, True])
def test_an_expression_with_two_results(shape, is_planar):
    x, other, second = (t.contiguous() if is_planar else t for t in map(last, [shape] * 3))
    assert_right(*pointwise(x, AFFINE, operands=(held(shape), other), second_out=second))


def test_a_slice_is_written_and_nothing_beside_it():
    x, whole = last((2, 16, 5, 7)), blank((2, 40, 5, 7))
    given = {"operands": (held(x.shape), last((2, 1, 5, 7))), "second_out": whole[:, 24:]}
    assert len(assert_right(*pointwise(x, AFFINE, out=whole[:, :16], **given))) == 1
    assert whole[:, 16:24].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("channels", [5, 8, 96, 200, 384, 512, 1024])
def test_a_sum_over_the_channels(channels):
    x = last((2, channels, 3, 7))
    x[1, -1, 2, 2] = torch.nan
    assert_right(*pointwise(x, RMS, constants=[1.0]), tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("read", "written"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float32),
        (torch.float32, torch.float16),
        (torch.float32, torch.float32),
        (torch.float64, torch.float64),
    ],
)
def test_types(read, written):
    x = last((2, 24, 5, 3), read)
    outs = {name: blank(x.shape, written) for name in ("out", "second_out")}
    assert_right(*pointwise(x, AFFINE, operands=(held(x.shape, read), x > 0), **outs))
    assert_right(*pointwise(x, RMS, constants=[1.0], out=outs["out"]), tolerance=8e-3)
    assert_right(*moments(x, 4))


@pytest.mark.parametrize(
    ("shape", "pooled", "taps", "stride", "padding", "dilation"),
    [
        ((2, 16, 9, 8), (5, 4), 3, 2, 1, 1),
        ((2, 16, 9, 8), (5, 4), 2, 2, 0, 1),  # as with ceil_mode
        ((1, 20, 6, 7), (6, 7), 5, 1, 2, 1),
        ((1, 8, 9, 9), (5, 5), 3, 1, 0, 2),
        ((1, 8, 4, 6, 5), (2, 3, 2), 2, 2, 0, 1),
    ],
)
def test_max_pool(shape, pooled, taps, stride, padding, dilation):
    x = last(shape, reach=50) - 60  # so that padding with zeros would show
    x[0, 1, 2] = torch.nan
    window = {"taps": taps, "stride": stride, "padding": padding, "dilation": dilation}
    window = {name: [value] * len(pooled) for name, value in window.items()}
    assert_right(*pointwise(x, sampling="maximum", out=blank((*shape[:2], *pooled)), **window))


@pytest.mark.parametrize(
    ("sides", "window"),
    [
        ((9, 12), (3, 2, 1, 1)),
        ((8, 7), (2, 2, 0, 1)),
        ((9, 9), (3, 1, 1, 2)),
        ((4, 5, 6), (3, 2, 1, 1)),
    ],
)
def test_max_pool_and_its_gradient_with_ties_and_nans(sides, window):
    x = last((2, 20, *sides))
    x[0, 1, :3], x[1, 2] = torch.nan, -torch.inf
    leaf = x.double().requires_grad_()
    pooled = getattr(torch.nn.functional, f"max_pool{len(sides)}d")(leaf, *window, ceil_mode=True)
    names = "taps", "stride", "padding", "dilation"
    given = {name: [n] * len(sides) for name, n in zip(names, window, strict=True)}
    outs = {name: blank(pooled.shape) for name in ("out", "second_out")}
    assert_right(*pointwise(x, sampling="argmax", **outs, **given))
    torch.testing.assert_close(outs["out"].double(), pooled, rtol=0, atol=0, equal_nan=True)
    dy, dx = last(pooled.shape), blank(x.shape)
    assert_right(*pointwise(dy, sampling="unpool", winners=outs["second_out"], out=dx, **given))
    assert torch.equal(dx.double(), torch.autograd.grad(pooled, leaf, dy.double())[0])


@pytest.mark.parametrize("factors", [(3,), (2, 2), (1, 2, 3)])
def test_nearest_upsampling(factors):
    x, ones = last((2, 16, *[3] * len(factors))), [1] * len(factors)
    window = {"taps": ones, "stride": factors, "padding": [0] * len(factors), "dilation": ones}
    out = blank((2, 16, *(3 * n for n in factors)))
    assert_right(*pointwise(x, sampling="nearest", out=out, **window))


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((3, 16, 7, 7), 4),
        ((2, 20, 300), 2),
        ((70, 8, 1, 3), 8),
        ((1, 24, 5, 9, 11), 1),
        ((2, 3, 16, 32), 3),
        ((1, 640, 90, 80), 1),  # which is merged in two launches
    ],
)
def test_moments_with_a_mean_far_above_the_deviation(shape, groups):
    ran = assert_right(*moments(last(shape) + 2000, groups))
    assert ran.count("merge_moments_f32") == 1 + (shape[1] == 640)


def test_moments_of_more_pixels_than_a_launch_can_count():
    with override(Options(max_bytes=4096)):
        assert assert_right(*moments(last((5, 8, 30, 30)), 2)).count("measure_f16") == 3


def test_a_nan_or_an_infinity_stays_in_its_group(device):
    x = last((2, 16, 20, 20)).to(device)
    x[0, 1, 0, 0], x[1, 9, 5, 5], x[1, 2, 0, 0] = torch.nan, torch.inf, -torch.inf
    step, call = moments(x, 16)
    step.op(*(call := call._replace(moments=call.moments.to(device))))
    torch.testing.assert_close(call.moments[0], x.float().mean((2, 3)), equal_nan=True)
    assert torch.equal(call.moments[1].isnan(), ~x.isfinite().all(3).all(2))
