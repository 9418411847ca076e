"""int8 layers whose input has a zero point."""

import copy
import pickle

import pytest
import torch
from torch import nn

import cutlass_conv as cc
from cutlass_conv.quant import FixedPoint, Precision, calibrate

LAYERS = [
    nn.Conv2d(24, 16, 1),
    nn.Conv2d(3, 16, 2, stride=2, bias=False),
    nn.Conv2d(12, 18, 3, groups=3, padding=1, padding_mode="reflect"),
    nn.Conv1d(20, 8, 3, dilation=2),
    nn.Conv3d(5, 8, 1),
]


def batch(layer, low, high):
    x = torch.empty(2, layer.in_channels, *[6] * len(layer.stride)).uniform_(low, high)
    x.view(-1)[:3] = torch.tensor([low, high, 0])
    return x


def expected(layer, small, x, below):
    """The usual definition: codes from 0 to 255, of which number `below` stands for zero."""
    plain, step = copy.deepcopy(layer).double(), small.input_scale.double()
    plain.weight.data = small.weight.double()
    return plain((((x.double() / step).round() + below).clamp(0, 255) - below) * step).float()


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
@pytest.mark.parametrize("below", [0, 15, 255])
def test_the_codes_span_the_lowest_input_to_the_highest(layer, below):
    x = batch(layer, -below / 32, (255 - below) / 32)
    small = calibrate(layer, [x], asymmetric=True)
    assert small.input_scale == 1 / 32
    x = (x * 5 * 32).round() / 4 / 32 + 1 / 256  # some saturate, and none is a tie
    torch.testing.assert_close(small(x), expected(layer, small, x, below), rtol=0, atol=1e-4)
    assert small.bias is layer.bias is None or torch.equal(small.bias, layer.bias)


@pytest.mark.parametrize(
    ("low", "high"), [(-1e-9, 3), (-0.17, 5), (-4, 1e-9), (-1, 3), (2, 3), (-2, 2)]
)
def test_zero_has_a_code_and_no_calibrated_value_saturates(low, high):
    layer = nn.Conv2d(1, 1, 1, bias=False)
    layer.weight.data.fill_(1)
    x = torch.linspace(low, high, 1000).view(1, 1, 1, -1)
    small = calibrate(layer, [x], asymmetric=True)
    assert small.input_scale < 1.01 * (high - min(low, 0)) / 254
    assert (small(x) - x).abs().max() < 0.501 * small.input_scale
    assert small(0 * x).abs().max() < 1e-6


@pytest.mark.parametrize("case", ["padded", "trained"])
def test_layers_that_stay_symmetric(case):
    layer = nn.Conv2d(8, 8, 3, padding=int(case == "padded"))
    if case == "trained":
        cc.convert(layer, precision=Precision(input=FixedPoint(8, 5)))
    x = batch(layer, 0, 2)
    small = calibrate(layer, [x], asymmetric=True)
    assert small.input_offset is None
    assert torch.equal(small(x), calibrate(layer, [x])(x))


def test_fp8_is_refused():
    with pytest.raises(ValueError, match=r"asymmetric=True needs dtype=torch\.int8"):
        calibrate(LAYERS[0], [batch(LAYERS[0], 0, 1)], torch.float8_e4m3fn, asymmetric=True)


def test_a_checkpoint_says_whether_a_layer_has_a_zero_point():
    layer, x = LAYERS[0], batch(LAYERS[0], 0, 1)
    plain, small = (calibrate(layer, [x], asymmetric=one) for one in (False, True))
    assert not torch.equal(plain(x), small(x))
    for saved, other in ((plain, small), (small, plain)):
        (loaded := copy.deepcopy(other)).load_state_dict(saved.state_dict())
        assert torch.equal(loaded(x), saved(x))
        assert loaded.state_dict().keys() == saved.state_dict().keys()
    assert torch.equal(pickle.loads(pickle.dumps(small))(x), small(x))
    del (state := small.state_dict())["offset_bias"]
    with pytest.raises(RuntimeError, match=r"Missing key.*offset_bias"):
        plain.load_state_dict(state)


def test_a_loader_that_takes_only_the_keys_it_knows_cannot_lose_a_zero_point():
    """As a distributed checkpoint is loaded."""
    layer, x = LAYERS[0], batch(LAYERS[0], 0, 1)
    saved = calibrate(layer, [x], asymmetric=True).state_dict()
    plain, other = (calibrate(layer, [batch(layer, -1, 1)], asymmetric=on) for on in (False, True))
    assert other.state_dict().keys() == saved.keys()
    with pytest.raises(RuntimeError, match="calibrated with asymmetric=True"):
        plain.load_state_dict({key: saved[key] for key in plain.state_dict()}, strict=False)


def test_the_range_bounds_both_ends():
    layer, x = LAYERS[0], batch(LAYERS[0], -1, 1)
    x.view(-1)[:2] = torch.tensor([-50, 100])
    small = calibrate(layer, [x], input_range="percentile", percentile=99, asymmetric=True)
    assert 1.9 < 255 * small.input_scale < 2.1


def test_it_exports_and_compiles():
    layer, x = LAYERS[0], batch(LAYERS[0], 0, 1)
    small = calibrate(layer, [x], asymmetric=True)
    assert torch.equal(torch.export.export(small, (x,)).module()(x), small(x))
    assert torch.equal(torch.compile(small, backend="aot_eager", fullgraph=True)(x), small(x))


@pytest.mark.parametrize("layer", LAYERS[:4], ids=repr)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_kernels_give_the_same_bits(layer, dtype):
    x = batch(layer, -0.3, 5)
    small = calibrate(layer, [x], asymmetric=True)
    x = (1.2 * x).to(dtype)
    with cc.simulate("sm_80"), cc.strict(), cc.trace() as ran:
        found = small(x)
    assert ran.launches
    assert torch.equal(found, small(x))
