"""`fuse` on int8 and fp8 layers.

Steps are powers of two and weights are whole multiples of theirs, so fp32 loses nothing, and only
the roundings to 8 bits show.
"""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cutlass_conv as cc
from cutlass_conv.nn.fusion import fuse
from cutlass_conv.nn.fusion.engine import lowering
from cutlass_conv.quant import calibrate
from cutlass_conv.quant.inference import NarrowConv2d
from cutlass_conv.tools import zoo
from tests.nn.fusion.support import Net, assert_same, left, steps, with_statistics

INT8, FP8 = torch.int8, torch.float8_e4m3fn
LARGEST = {INT8: 127, FP8: 448}
STEP = 1 / 16
ACCURATE = {"asymmetric": True, "correct_bias": True}


def layer(c, k, taps, dtype, step=STEP, **options):
    conv = nn.Conv2d(c, k, taps, padding=taps // 2, **options)
    conv.weight.data.random_(-4, 5).mul_(8)
    conv.weight.data[:, 0, 0, 0] = LARGEST[dtype]
    conv.weight.data /= 256
    conv.bias.data.random_(-8, 9).div_(8)
    return NarrowConv2d(conv, LARGEST[dtype] * step, dtype)


def network(wiring, dtype=INT8, **members):
    norm = nn.BatchNorm2d(16, eps=0.25)
    norm.running_var.fill_(3.75)
    norm.running_mean.random_(-4, 5).div_(4)
    norm.weight.data = torch.tensor([1.0, -2.0]).repeat(8)
    layers = {"first": layer(3, 16, 3, dtype), "c": layer(16, 16, 3, dtype)}
    layers |= {"d": layer(16, 16, 1, dtype), "wide": layer(32, 8, 1, dtype), "norm": norm.eval()}
    model = Net(wiring)
    model._modules = layers | members
    return model


def ranged(model, *names):
    """As `calibrate` leaves a layer. The range itself matters only to a shortcut."""
    for name in names:
        model.get_submodule(name).keep_range(torch.zeros(16))
    return model


def photos(*shape):
    return torch.randint(-32, 33, shape or (2, 3, 7, 6)) / 16


def rounded(x, dtype, step=STEP):
    codes = (x / step).clamp(-LARGEST[dtype] - (dtype is INT8), LARGEST[dtype])
    return (codes.round() if dtype is INT8 else codes.to(dtype).float()) * step


def chain(m, x):
    return m.d(F.silu(m.c(F.max_pool2d(m.norm(m.first(x)).relu(), 2))).clamp(max=0).sign())


def joined(m, x):
    y = m.first(x).relu()
    small = F.interpolate(m.c(F.max_pool2d(y, 2)), scale_factor=2)
    return m.wide(torch.cat([y[..., : small.shape[2], :], small], 1))


def unet(m, x):
    y = m.first(x).relu()
    return m.wide(torch.cat([y, F.interpolate(m.c(F.max_pool2d(y, 2)), scale_factor=2)], 1))


def also_returned(m, x):
    y = m.norm(m.first(x)).relu()
    return (m.c(y) + y).relu(), y


def residual(m, x, skip=lambda y: y):
    y = m.first(x).relu()
    return (skip(y) + m.d(m.norm(m.c(y)).relu())).relu()


def shortcut(m, x, skip=lambda m, y: m.norm(m.d(y))):
    y = m.first(x).relu()
    return m.last((skip(m, y) + m.c(y)).relu())


@pytest.mark.parametrize("dtype", [INT8, FP8])
@pytest.mark.parametrize("wiring", [chain, joined, unet, also_returned])
def test_codes_between_layers_change_no_result(wiring, dtype):
    model = network(wiring, dtype)
    fused = fuse(model, photos(2, 3, 6, 4))
    for shape in ((2, 3, 6, 4), (3, 3, 8, 10)):
        assert_same(fused, model, photos(*shape), tolerance=0)


def test_pooling_upsampling_and_cat_move_codes():
    fused = fuse(network(unet), photos(2, 3, 6, 4))
    assert steps(fused) == ["relu quantize quantize cat", "quantize", ""]
    moved = {one.what: one.bytes for one in fused.report.unfused}
    codes = 2 * 16 * 6 * 4
    assert moved == {
        "quantize": 5 * 2 * 3 * 6 * 4,
        "max pool": codes * 5 // 4,
        "upsample": codes * 5 // 4,
    }


@pytest.mark.parametrize("dtype", [INT8, FP8])
def test_a_skip_connection_reads_the_codes_of_the_layer_beside_it(dtype):
    model, x = network(residual, dtype), photos()
    assert_same(fuse(model, x), model, x, tolerance=0)
    fused = fuse(ranged(model, "c"), torch.zeros_like(x))
    assert steps(fused) == ["relu quantize", "batch norm relu quantize", "add relu"]
    assert torch.equal(fused(x), residual(model, x, lambda y: rounded(y, dtype)))


@pytest.mark.parametrize(
    ("names", "step", "tensors"), [("c", STEP, 2), ("cd", 2 * STEP, 2), ("cd", STEP, 1)]
)
def test_layers_share_codes_only_if_calibrate_gave_them_one_scale(names, step, tensors):
    model, x = network(read_twice, d=layer(16, 16, 1, INT8, step)), photos()
    fused = fuse(ranged(model, *names), x)
    assert_same(fused, model, x, tolerance=0)
    assert steps(fused)[0] == "relu" + " quantize" * tensors
    assert left(fused) == ["quantize"]


@pytest.mark.parametrize("dtype", [INT8, FP8])
def test_a_shortcut_stores_its_sums_in_the_range_that_calibrate_saw(dtype):
    def skip(m, y):
        bias = m.d.bias.view(-1, 1, 1)
        return m.norm(rounded(m.d(y) - bias, dtype, 1 / 8) + bias)

    model, x = network(shortcut, dtype, last=layer(16, 16, 1, dtype)), photos()
    assert_same(fuse(model, x), model, x, tolerance=0)
    model.d.keep_range(torch.full((16,), LARGEST[dtype] / 8))
    fused = fuse(ranged(model, "c"), x)
    assert steps(fused) == ["relu quantize", "quantize", "add relu quantize", ""]
    assert torch.equal(fused(x), shortcut(model, x, skip))
    for one in (fused, model):
        one.d.bias[::2] += 4
    assert torch.equal(fused(x), shortcut(model, x, skip))
    model.d.input_scale.data.mul_(2)  # which makes the range stale
    assert_same(fuse(model, x), model, x, tolerance=0)


def unsigned(model, *names):
    """With codes from zero up, at a quarter of the step."""
    for name in names:
        model.get_submodule(name).spread_codes(0, 255 * STEP / 4)
    return model


def padded_first(m, x):
    return m.d(F.pad(m.first(x).relu(), (1, 2, 1, 0)))


def read_twice(m, x):
    y = m.first(x).relu()
    return m.c(y), m.d(y)


@pytest.mark.parametrize("wiring", [chain, joined, unet, padded_first, read_twice])
def test_zero_points_change_no_result(wiring):
    model, x = unsigned(network(wiring), "d", "wide"), photos(2, 3, 6, 4)
    assert_same(fuse(ranged(model, "c", "d"), x), model, x, tolerance=0)


def test_layers_with_one_scale_and_two_zero_points_share_no_codes():
    model, x = unsigned(network(read_twice, c=layer(16, 16, 3, INT8, STEP / 4)), "d"), photos()
    assert model.c.input_scale == model.d.input_scale
    assert_same(fuse(ranged(model, "c", "d"), x), model, x, tolerance=0)


def test_skips_and_shortcuts_beside_a_zero_point():
    def skip(m, y):
        bias = m.d.bias.view(-1, 1, 1)
        return m.norm(rounded(m.d(y) - bias, INT8, 1 / 8) + bias)

    def bottleneck(m, x, skip=lambda y: y):
        y = m.first(x).relu()
        return skip(y) + m.c(m.d(y))

    model, x = unsigned(network(shortcut, last=layer(16, 16, 1, INT8)), "d", "last"), photos()
    model.d.keep_range(torch.full((16,), 127 / 8))
    assert torch.equal(fuse(model, x)(x), shortcut(model, x, skip))
    model = ranged(unsigned(network(bottleneck), "d"), "d")
    wanted = bottleneck(model, x, lambda y: (y * 4 / STEP).round().clamp(max=255) * STEP / 4)
    assert torch.equal(fuse(model, torch.zeros_like(x))(x), wanted)


def test_a_fused_model_follows_a_checkpoint_with_other_zero_points():
    x, plain, other = photos(), network(read_twice), unsigned(network(read_twice), "d")
    fused = fuse(copy.deepcopy(plain), x)
    for saved in (other, plain):
        fused(x)
        fused.load_state_dict(saved.state_dict())
        assert_same(fused, saved, x, tolerance=0)


def test_a_shortcut_is_not_rounded_unless_the_total_is():
    def wiring(m, x):
        y = m.first(x).relu()
        total = m.c(y) + m.d(y)
        return m.last(total), total.relu()

    model, x = network(wiring, last=layer(16, 16, 1, INT8)), photos()
    assert_same(fuse(ranged(model, "c", "d"), x), model, x, tolerance=0)


@pytest.mark.parametrize("odd", ["large filter", "large bias", "tiny filter", "no filter"])
def test_one_odd_channel_of_a_shortcut_costs_the_others_nothing(odd):
    def wiring(m, x):
        y = m.first(x)
        return m.last(m.norm(m.c(y) + m.d(y)).relu())

    layers = {"first": nn.Conv2d(3, 16, 3), "c": nn.Conv2d(16, 16, 3, padding=1)}
    layers |= {"d": nn.Conv2d(16, 16, 1), "last": nn.Conv2d(16, 16, 1)}
    model = network(wiring, norm=nn.BatchNorm2d(16, momentum=1.0), **layers)
    x = torch.randn(2, 3, 12, 12)
    with torch.no_grad():
        model.d.weight[0] *= {"large filter": 100, "tiny filter": 1e-6, "no filter": 0}.get(odd, 1)
        model.d.bias[0] = 100 if odd == "large bias" else 1
        model(x)
        with torch.autocast("cpu", enabled=odd == "tiny filter"):
            model.d.bias[0] += 0.003  # which bf16 loses
            small = calibrate(model.eval(), [x])
        fused = fuse(small, x)
        assert steps(fused)[1:3] == ["quantize", "add batch norm relu quantize"]
        assert (fused(x) - model(x)).norm() < 1.3 * (small(x) - model(x)).norm()


@pytest.mark.parametrize("case", ["plain", "declined", "reused", "trained"])
def test_which_layers_codes_calibrate_lets_a_skip_connection_read(case):
    def wiring(m, x):
        y = m.a(x).relu()
        return y + m.b(y), m.b(300 * x) if case == "reused" else x

    model, x = Net(wiring), torch.randn(2, 8, 6, 5)
    if case == "trained":
        cc.convert(model, precision=cc.quant.Precision(input=cc.quant.FixedPoint(8, 7)))
    small = calibrate(model, [x, x], quantize_skips=case != "declined")
    change = (fuse(small, x)(x)[0] - small(x)[0]).abs().max()
    assert 1e-4 < change <= small.b.input_scale if case == "plain" else change < 1e-5


def test_floating_point_layers_and_norms_between_8_bit_ones():
    model = nn.Sequential(
        *(nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.ReLU6()),
        *(nn.Conv2d(24, 24, 3, groups=24), nn.ReLU6(), nn.Conv2d(24, 32, 1)),
        *(nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect")),
        *(nn.Conv2d(32, 32, 3, groups=4), nn.Conv2d(32, 5, 2, padding="same")),
    )
    x = torch.randn(2, 3, 12, 11)
    small = calibrate(with_statistics(model), [x])
    fused = fuse(small, x)
    assert_same(fused, small, x, tolerance=0.01)
    assert "neither reads nor writes 8-bit codes" in str(fused.report)
    assert_same(pickle.loads(pickle.dumps(fused)), small, x[:1], tolerance=0.01)
    with torch.no_grad():
        assert_same(torch.compile(small, backend="cutlass_conv"), small, x, tolerance=0.01)


def test_the_check_on_the_example_tells_a_wrong_scale_from_rounding(monkeypatch):
    model, x = ranged(network(residual), "c"), photos()
    fuse(model, x)
    rule = lowering._RULES["dequantize"]
    monkeypatch.setitem(lowering._RULES, "dequantize", lambda *given: rule(*given) * 2)
    with pytest.warns(cc.FallbackWarning, match=r"differed.*quantize_skips=False"):
        fuse(model, x)


def test_a_fused_model_follows_a_checkpoint():
    x = photos()
    fused, other = fuse(network(chain), x), network(chain, c=layer(16, 16, 3, INT8, 2 * STEP))
    fused(x)
    fused.load_state_dict(other.state_dict())
    assert_same(fused, other, x, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, ACCURATE])
def test_resnet_50_in_launches_and_bytes(options):
    model, x = zoo.named_model("resnet50").eval().half(), torch.randn(1, 3, 32, 32).half()
    small = calibrate(copy.deepcopy(model).float(), [x], **options).half()
    batch = torch.empty(128, 3, 224, 224, dtype=torch.half)
    ours, floating = (cc.explain(fuse(one, x), batch, arch="sm_90") for one in (small, model))
    assert 53 < len(ours.launches) <= 58
    assert ours.bytes <= 0.6 * floating.bytes


def on_kernels(arch, dtype):
    slow = () if (arch, dtype) == ("sm_80", INT8) else pytest.mark.slow
    return pytest.param(arch, dtype, marks=slow)


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [on_kernels(*one) for one in [("sm_80", INT8), ("sm_90", INT8), ("sm_90", FP8)]],
)
@pytest.mark.parametrize(
    ("wiring", "launches"),
    [
        (residual, 3),
        pytest.param(shortcut, 4, marks=pytest.mark.slow),
        pytest.param(unet, 5, marks=pytest.mark.slow),
    ],
)
def test_kernels_give_the_same(wiring, launches, arch, dtype):
    model, x = network(wiring, dtype, last=layer(16, 16, 1, dtype)), photos(2, 3, 6, 4).half()
    model.d.keep_range(torch.full((16,), LARGEST[dtype] / 8))
    fused = fuse(ranged(model, "c").half(), x)
    expected = fused(x)
    with cc.simulate(arch), cc.strict(), cc.trace() as ran:
        found = fused(x)
    assert len(ran.launches) == launches
    # Hopper's fp8 sums are short, and may tip a rounding.
    limit = 0 if dtype is INT8 else expected.abs().max().item() / 32
    torch.testing.assert_close(found, expected, rtol=0, atol=limit)
    with cc.simulate(arch):
        assert cc.compare(fused, x).ok


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "options"), [(18, {}), (50, ACCURATE)])
def test_a_pretrained_resnet_keeps_its_top_label(depth, options):
    model, why_random = zoo.pretrained_resnet(depth)
    if why_random:
        pytest.skip(why_random)
    photo = zoo.photo()
    mirrored = [photo.flip(3), photo.flip(2)]
    small = calibrate(model.eval(), mirrored, **options)
    fused = fuse(small.half(), photo[..., :32, :32].half())
    with cc.simulate("sm_90"), cc.strict(), cc.trace() as ran, torch.no_grad():
        found = fused(photo.half())
    assert len(fused.report.fused) < len(ran.launches) <= len(fused.report.fused) + 5
    assert found.argmax() == model(photo).argmax()
    assert found.float().softmax(1).max() > 1 / 3
