"""A pinned layer fuses like any other, and its launch keeps the pinned kernel."""

import copy
import pickle

import pytest
import torch
from torch import nn

import cutlass_conv as cc
from cutlass_conv.nn.fusion import backend
from cutlass_conv.nn.fusion.report import Reason
from cutlass_conv.ops.context import pin_stack
from tests.nn.fusion.support import Net, assert_same, block, images, steps
from tests.nn.fusion.test_python import on_values
from tests.release.models import PINNED

OTHER = "mma_fprop_f16_128x128x32_4stage"
pytestmark = pytest.mark.slow  # each pin and epilogue is a build


def half_images():
    return images().half().to(memory_format=torch.channels_last)


def prepared(model):
    return cc.convert(model.half(), channels_last=True)


def pins_used(function, model, x):
    """For each fprop launch, the pinned kernel that it is, or None."""
    with cc.simulate("sm_80"), cc.strict(), cc.trace() as ran, torch.no_grad():
        result = function(x)
    with torch.no_grad():
        torch.testing.assert_close(result, model(x), rtol=2e-2, atol=2e-2)
    names = [launch.kernel for launch in ran.launches if "fprop" in launch.kernel]
    return [next(filter(name.startswith, (PINNED, OTHER)), None) for name in names]


@pytest.mark.parametrize(
    ("pins", "expected"),
    [
        ({}, [None, None]),
        ({"0.b": PINNED}, [None, PINNED]),
        ({"0.bn": PINNED, "0.b": OTHER}, [None, OTHER]),
        ({"0": PINNED}, [PINNED, PINNED]),
        ({"": PINNED, "0.a": OTHER}, [OTHER, PINNED]),
    ],
)
def test_fuse_and_the_compile_backend_keep_pins(pins, expected):
    model, x = prepared(nn.Sequential(block()).eval()), half_images()
    model[0].bn.unused = cc.CutlassConv2d(1, 1, 1)  # so that the batch norm can be pinned
    for name, kernel in pins.items():
        cc.pin(model.get_submodule(name), kernel)
    fused = cc.fuse(model, x, cuda_graph=True)
    assert (steps(fused), fused.report.kept) == (["batch norm relu", "batch norm add relu"], {})
    for each in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert pins_used(each, model, x) == expected

    for options in ({}, {"then": "aot_eager"}):
        torch.compiler.reset()
        compiled = torch.compile(model, backend=backend, options=options, fullgraph=True)
        assert pins_used(compiled, model, x) == expected


def test_pins_in_and_around_modules_that_stay_python():
    model, x = prepared(nn.Sequential(Net(on_values, inner=block())).eval()), half_images()
    cc.pin(model[0], PINNED)
    cc.pin(model[0].inner.b, OTHER)
    expected = pins_used(model, model, x)
    assert set(expected) == {PINNED, OTHER}
    fused = cc.fuse(model, x)
    assert fused.report.kept == {"": Reason.PARENT, "0": Reason.VALUES}
    assert pins_used(pickle.loads(pickle.dumps(fused)), model, x) == expected


def computed_weight_and_conv1d(m, x):
    y = m.bn(cc.conv2d(x, m.b.weight + 0 * x.mean())).relu()
    return m.line(y.flatten(2))


def test_a_pin_reaches_a_function_call_and_a_1d_layer():
    inner = Net(computed_weight_and_conv1d, line=nn.Conv1d(8, 8, 1))
    model, x = prepared(nn.Sequential(inner).eval()), half_images()
    cc.pin(model[0], PINNED)
    fused = pickle.loads(pickle.dumps(cc.fuse(model, x)))
    assert steps(fused) == ["batch norm relu", ""]
    assert pins_used(fused, model, x) == [PINNED, PINNED]
    assert_same(torch.compile(fused, backend="eager"), model, x, tolerance=1e-2)
    with pytest.raises(RuntimeError):
        fused(x[:, :3])
    assert pin_stack() == ()


def test_a_users_hook_beside_a_pin_still_sees_its_layer():
    model, x = prepared(block()), half_images()
    cc.pin(model.a, PINNED).register_forward_hook(lambda *_: None)
    fused = cc.fuse(model, x)
    assert pins_used(fused, model, x) == [PINNED, None]


def test_the_compile_backend_keeps_a_pin_where_gradients_are_needed():
    model, x = prepared(block()), half_images()
    cc.pin(model.b, PINNED)
    torch.compiler.reset()
    with cc.simulate("sm_80"), cc.strict(), cc.trace() as ran:
        assert torch.compile(model, backend=backend, fullgraph=True)(x).requires_grad
    assert [launch.kernel.startswith(PINNED) for launch in ran.launches] == [False, True]
