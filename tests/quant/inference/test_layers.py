import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import cutlass_conv as cc
from cutlass_conv.ops.operator import OPERATORS
from cutlass_conv.quant.inference import NarrowConv2d, calibrate
from cutlass_conv.quant.inference.convolution import INT8_FP8
from tests.quant.inference.oracle import FP8, INT8, expected, operands
from tests.support import kernels

BOTH = pytest.mark.parametrize("dtype", [INT8, FP8], ids=["int8", "fp8"])
FORMATS = (torch.contiguous_format, torch.channels_last)


def small_model(dtype=INT8):
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 1, bias=False)
    x = torch.randn(2, 3, 8, 9)
    return calibrate(nn.Sequential(*layers), [x], dtype), x


@BOTH
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("wide", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_cpu_tensors_get_the_same_definition_from_pytorch(dtype, wide, groups):
    conv = nn.Conv2d(120, 18, (2, 3), padding="same", dilation=(1, 2), groups=groups, dtype=wide)
    x, layer = torch.randn(2, 120, 5, 6, dtype=wide), NarrowConv2d(conv, 2.5, dtype)
    with cc.trace() as ran:
        assert torch.equal(layer(x), expected(conv, x, 2.5, dtype))
    assert (len(ran.fallbacks), ran.launches) == (1, [])
    with cc.strict(), pytest.raises(cc.UnsupportedError, match="simulate"):
        layer(x)


@pytest.mark.parametrize(("c", "taps"), [(1, 3), (8, 1), (8, 3), (1, 1)])
@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("input_format", FORMATS)
def test_the_memory_format_is_that_of_conv2d(c, taps, weight_format, input_format):
    conv, x = nn.Conv2d(c, 4, taps), torch.randn(2, c, 5, 6).to(memory_format=input_format)
    moved = NarrowConv2d(conv, 1.0).to(memory_format=weight_format)
    conv.to(memory_format=weight_format)
    assert moved(x).stride() == NarrowConv2d(conv, 1.0)(x).stride() == conv(x).stride()
    assert moved.codes.is_contiguous()


def test_unbatched_and_empty_inputs(device):
    conv = nn.Conv2d(8, 4, 3)
    x, peak = operands(conv, (8, 5, 6), INT8)
    layer = NarrowConv2d(conv, peak).to(device)
    assert torch.equal(layer(x.to(device)).cpu(), expected(conv, x, peak, INT8))
    assert layer(torch.empty(0, 8, 5, 6, device=device)).shape == (0, 4, 3, 4)


def test_an_all_zero_filter_gives_its_bias(device, dtype):
    conv = nn.Conv2d(8, 4, 3)
    conv.weight.data[2] = 0
    y = NarrowConv2d(conv, 1e-3, dtype).to(device)(torch.randn(1, 8, 5, 6, device=device)).cpu()
    assert y.isfinite().all()
    assert (y[:, 2] == conv.bias[2]).all()


def test_autocast_sets_the_output_type(device):
    conv, x = nn.Conv2d(8, 4, 3), torch.randn(1, 8, 5, 6)
    layer = NarrowConv2d(conv, 3.0).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x.to(device))
    torch.testing.assert_close(y.cpu(), expected(conv, x.bfloat16(), 3.0, INT8), rtol=0, atol=0)


@BOTH
def test_casts_leave_the_buffers_alone(dtype):
    conv = nn.Conv2d(8, 12, 3, groups=2)
    layer = NarrowConv2d(conv, 1e-6, dtype)
    before = copy.deepcopy(layer.state_dict())
    layer.half().to(torch.bfloat16).double().type(torch.float16)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(layer.weight, conv.weight.half(), rtol=1 / 15, atol=1e-3)
    assert layer.to("meta", torch.float32)(torch.empty(1, 8, 5, 6, device="meta")).is_meta


@BOTH
def test_copies_and_checkpoints_give_the_same_results(dtype):
    model, x = small_model(dtype)
    torch.save(model, file := io.BytesIO())
    other = small_model(dtype)[0]
    assert not torch.equal(other(x), model(x))
    other.load_state_dict(load(save(model.state_dict())))
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (other, loaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert torch.equal(twin(x), model(x))


def test_a_checkpoint_of_another_format_is_refused():
    model, x = small_model()
    state, y = model.state_dict(), model(x)
    with pytest.raises(RuntimeError, match="format_version is 3, not 1 or 2"):
        model.load_state_dict(state | {"0.format_version": torch.tensor(3)})
    with pytest.raises(RuntimeError, match=r"weight_scale is torch\.float16"):
        model.load_state_dict(state | {"0.weight_scale": state["0.weight_scale"].half()})
    with pytest.raises(RuntimeError, match=r"codes is torch\.uint8, not torch\.int8"):
        model.load_state_dict(small_model(FP8)[0].state_dict(), strict=False)
    assert torch.equal(model(x), y)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(1, 7, 5, 5), RuntimeError, "to have 8 channels"),
        (torch.ones(1, 8, 2, 5), RuntimeError, "kernel size"),
        (torch.ones(8, 5), RuntimeError, "3D .* or 4D"),
        (torch.ones(1, 8, 5, 5, dtype=torch.int8), RuntimeError, "floating point"),
        ([1.0], TypeError, "expected a tensor"),
    ],
)
def test_bad_input_is_refused(x, error, message):
    with cc.simulate("sm_80"), pytest.raises(error, match=message):
        NarrowConv2d(nn.Conv2d(8, 4, 3), 1.0)(x)


@pytest.mark.parametrize(
    ("arch", "dtype", "fix"), [("sm_75", INT8, "float16"), ("sm_86", FP8, "int8")]
)
def test_an_older_gpu_is_refused(arch, dtype, fix):
    model, x = small_model(dtype)
    with cc.simulate(arch):
        with pytest.raises(cc.UnsupportedError, match=f"this is {arch}.*{fix}"):
            model(x)
        with pytest.raises(cc.UnsupportedError, match=f"this is {arch}"):
            small_model(dtype)


def test_derivatives_are_refused():
    model, x = small_model()
    with pytest.raises(RuntimeError, match="for inference"):
        torch.func.jvp(model, (x,), (x,))
    y = model(x.requires_grad_())
    with pytest.raises(RuntimeError, match="for inference"):
        y.sum().backward()


def test_the_operator_passes_opcheck():
    layer, x = NarrowConv2d(nn.Conv2d(8, 4, 3), 3.0), torch.randn(2, 8, 5, 6)
    tensors = x, layer.codes, layer.input_scale, layer.weight_scale, layer.bias
    torch.library.opcheck(INT8_FP8, (*tensors, [1, 2], [1, 0], [1, 1], [0, 0], 1, 8, True, ""))


@BOTH
@pytest.mark.parametrize("fault", [1.05, torch.nan, torch.inf])
def test_the_judge_tells_a_wrong_result_from_a_right_one(dtype, fault):
    layer, x = NarrowConv2d(nn.Conv2d(8, 4, 1), 3.0, dtype), torch.randn(2, 8, 5, 6)
    x[0, 0, 0, 0] = torch.nan
    tensors = x, layer.codes, layer.input_scale, layer.weight_scale, layer.bias
    args, y = (*tensors, [1, 1], [0, 0], [1, 1], [0, 0], 1, 8, False, ""), layer(x)
    assert OPERATORS[INT8_FP8].judge(y, OPERATORS[INT8_FP8].named(*args))[0] == 0
    y[1, 2] *= fault
    error, limit = OPERATORS[INT8_FP8].judge(y, OPERATORS[INT8_FP8].named(*args))
    assert error > limit


def test_it_compiles_to_one_graph_for_any_size(device):
    model, _ = small_model()
    compiled = torch.compile(model.to(device), fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in ((2, 3, 8, 9), (4, 3, 11, 7)):
        x = torch.randn(shape, device=device, requires_grad=True)
        with cc.trace() as ran:
            y = compiled(x)
        assert len(ran.launches) == 3
        torch.testing.assert_close(y, model(x))
    with pytest.raises(RuntimeError, match="for inference"):
        y.sum().backward()


def test_explain_and_warmup_foresee_the_launches(device, dtype):
    model, x = small_model(dtype)
    model, x = model.to(device), x.to(device)
    explained, built = cc.explain(model, x), cc.warmup(model, x)
    with cc.trace() as ran:
        model(x)
    assert list(explained.launches) == kernels(ran)
    assert list(explained.copies) == ran.copies
    assert explained.flops == 2 * (2 * 6 * 7) * (16 * 27 + 8 * 16)
    assert set(built) == set(kernels(ran))
