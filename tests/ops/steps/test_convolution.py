"""What only a fused graph asks of a convolution: moments, shortcuts, and dgrad's epilogue."""

import pytest
import torch

from cutlass_conv.dispatch.records import task_key
from cutlass_conv.generator.arch import get_arch
from cutlass_conv.ops.context import override
from cutlass_conv.planning.request import Options
from tests.ops.steps.support import assert_right, blank, convolution, last

pytestmark = pytest.mark.slow  # each epilogue is a build
TILES = {"sm_80": "mma_{}_f16_128x32x32_4stage", "sm_90": "wgmma_{}_f16_128x64x64_pingpong"}
either_family = pytest.mark.parametrize("arch", TILES)


def on(arch, *passes, **options):
    return override(Options(frozenset(map(TILES[arch].format, passes)), **options))


def measured(shape, k, groups, **given):
    """A 3x3 layer with a large mean."""
    axes = len(shape) - 2
    x, w, out = last(shape), last((k, shape[1], *[3] * axes), reach=1), (shape[0], k, *shape[2:])
    bias = torch.full((k,), 1500.0)
    return convolution(x, w, out, groups, bias=bias, padding=[1] * axes, **given)


def assert_in_epilogue(ran):
    assert not any(name.startswith("measure") for name in ran), ran
    assert ran[-1].startswith("merge_moments")


@either_family
@pytest.mark.parametrize(
    ("shape", "k", "groups"),
    [
        ((2, 16, 24, 24), 72, 9),
        ((9, 16, 7, 7), 32, 32),
        ((150, 16, 1, 2), 16, 2),
        ((3, 16, 333), 24, 1),
        ((1, 16, 1, 20, 21), 16, 4),
        ((3, 16, 1, 10, 11), 16, 4),
        ((2, 16, 3, 9, 10), 16, 4),
    ],
    ids=str,
)
def test_moments_come_from_the_epilogue(arch, shape, k, groups):
    with on(arch, "fprop", "fprop3d"):
        assert_in_epilogue(assert_right(*measured(shape, k, groups), arch, shuffle=1))


@pytest.mark.parametrize("tile", ["128x256x64_cooperative", "128x128x64_pingpong"])
def test_moments_with_a_residual_in_buffers_that_are_used_again(tile):
    step, call = measured((3, 16, 15, 14), 264, 33, residual=last((3, 264, 15, 14)))
    with override(Options(frozenset([f"wgmma_fprop_f16_{tile}"]))):
        assert_in_epilogue(assert_right(step, call, "sm_90", sm_count=2, shuffle=2))


@either_family
@pytest.mark.parametrize("shape", [(5, 16, 20, 20), (1, 16, 50, 30), (2, 16, 50, 30)], ids=str)
def test_moments_of_a_layer_that_is_cut_into_pieces(arch, shape):
    with on(arch, "fprop", max_bytes=30000):
        assert len(assert_right(*measured(shape, 16, 2), arch)) > 2


@pytest.mark.parametrize(("k", "c", "groups"), [(20, 16, 1), (16, 3, 1), (64, 64, 2), (40, 40, 10)])
def test_moments_of_ragged_stem_and_grouped_layers(k, c, groups):
    x, w = last((2, c, 12, 13)), last((k, c // groups, 3, 3))
    assert_right(*convolution(x, w, (2, k, 10, 11), 2, groups=groups))


def test_moments_of_a_depthwise_layer():
    x, w = last((3, 48, 30, 23)), last((48, 1, 3, 3)).contiguous()
    step, call = convolution(x, w, x.shape, 48, groups=48, padding=[1, 1], activation="relu")
    with override(Options(frozenset(["depthwise_fprop_f16_3x3"]))):
        assert_in_epilogue(assert_right(step, call))


@either_family
@pytest.mark.parametrize(
    ("shape", "taps", "stride", "padding", "sides"),
    [
        ((2, 16, 9, 10), 4, 2, 1, (18, 20)),
        ((3, 16, 9, 10), 3, 2, 1, (17, 19)),
        ((2, 16, 40), 8, 4, 2, (160,)),
        ((2, 16, 3, 4, 5), 2, 2, 0, (6, 8, 10)),
    ],
    ids=str,
)
def test_a_transposed_layer_takes_the_whole_epilogue(arch, shape, taps, stride, padding, sides):
    axes, out = len(sides), (shape[0], 24, *sides)
    given = {"transposed": True, "stride": [stride] * axes, "padding": [padding] * axes}
    given |= {"scale": last((1, 24)).flatten(), "residual": last(out), "second_out": blank(out)}
    given |= {"expression": "1;leaky_relu y c0;return y v0", "constants": [0.5]}
    step, call = convolution(last(shape), last((16, 24, *[taps] * axes)), out, 3, **given)
    with on(arch, "dgrad", "strided_dgrad", "dgrad3d"):
        assert_in_epilogue(assert_right(step, call, arch))


@either_family
def test_causal_padding(arch):
    x, w = last((2, 16, 3, 6, 5)), last((16, 16, 3, 3, 3))
    with on(arch, "fprop3d"):
        step, call = convolution(x, w, x.shape, padding=[2, 1, 1], output_padding=[-2, 0, 0])
        assert len(assert_right(step, call, arch)) == 1


def in_one_sum(step, call):
    kernel = TILES["sm_90"].format("fprop3d" if call.input.dim() == 5 else "fprop")
    (task,) = step.tasks(get_arch("sm_90"), call, [])
    route = task_key(task), f"{kernel} cluster_size=1 one_sum=1"
    return override(Options(routes=frozenset([route])))


def with_shortcut(sides, stride, scales=(None, None), c=24):
    out, axes = (3, 72, *sides), len(sides)
    whole = last((3, c, *(n * stride for n in sides)))
    given = {"shortcut": whole[:, :, *[slice(None, None, stride)] * axes]}
    given |= {"shortcut_weight": last((72, c, *[1] * axes)), "padding": [1] * axes}
    given |= {"scale": scales[0], "shortcut_scale": scales[1], "bias": last((1, 72)).flatten()}
    return convolution(last((3, 16, *sides)), last((72, 16, *[3] * axes)), out, **given)


@either_family
@pytest.mark.parametrize(
    ("sides", "stride", "c"),
    [((9, 10), 1, 136), ((5, 7), 2, 24), ((99,), 1, 24), ((3, 4, 5), 2, 8)],
)
def test_a_shortcut_joins_the_sums_on_hopper(arch, sides, stride, c):
    step, call = with_shortcut(sides, stride, c=c)
    with in_one_sum(step, call) if arch == "sm_90" else on(arch, "fprop", "fprop3d"):
        ran = assert_right(step, call, arch, sm_count=1)
    assert len(ran) == (1 if arch == "sm_90" else 2)


def test_a_shortcut_with_scales_that_are_far_apart_or_zero():
    scales = [10 ** torch.empty(72).uniform_(-5, 1) * (-1) ** torch.arange(72) for _ in range(2)]
    scales[0][:3], scales[1][2:5] = 0, 0
    step, call = with_shortcut((5, 7), 2, scales)
    call.bias.zero_()
    (expected,) = step.reference(call)
    with in_one_sum(step, call):
        ran = assert_right(step, call, "sm_90", tolerance=1.0)
    assert [name.split("_")[0] for name in ran] == [*["pointwise"] * 3, "wgmma"]
    errors, sizes = (t.abs().amax((0, 2, 3)) for t in (call.out - expected, expected))
    assert (errors <= 1.5e-3 * sizes + 6e-8).all()
