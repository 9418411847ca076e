"""`convert(model, op=fn)`, and how `compare` judges `fn`. None of it needs a kernel."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import cutlass_conv as cc
from cutlass_conv import quant
from tests.nn import layers
from tests.ops.test_subclasses import Scaled
from tests.tools.models import cnn, unchanged


def unfolded(x, w, b, stride, padding, dilation, groups):
    size = cc.output_size(x.shape, w.shape, stride, padding, dilation)
    # In 16 bits, the gradient of `unfold` would round after each tap.
    y = w.flatten(1) @ F.unfold(x.double(), w.shape[2:], dilation, padding, stride).to(x.dtype)
    return (y if b is None else y + b[:, None]).reshape(size)


def doubled(*args):
    return 2 * F.conv2d(*args)


def forgets_dilation(x, w, b, stride, padding, dilation, groups):
    return F.conv2d(x, w, b, stride, 1, 1, groups)


def three_layers():
    middle = nn.Conv2d(8, 8, 3, padding=2, dilation=2)
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), middle, nn.Conv2d(8, 4, 3, padding=1))
    return model, torch.randn(2, 3, 9, 8)


def failures(report):
    checks = (check for layer in report.layers for check in layer.checks)
    return [(check.site.layer, check.result) for check in checks if not check.ok]


def test_the_chosen_layers_call_it_until_revert():
    model, x = three_layers()
    original, keys = copy.deepcopy(model), list(model.state_dict())
    cc.convert(model, op=doubled, include=lambda name, _: name == "2")
    for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(same(x), 2 * original(x))
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
    assert list(model.state_dict()) == keys
    assert "op=doubled" in repr(model)
    report = cc.conversion_report(cc.convert(model))
    assert (report.ops, "1 call doubled and not our" in str(report)) == ({"2": "doubled"}, True)
    assert torch.equal(cc.revert(model)(x), original(x))
    assert vars(model[2]).keys() == vars(original[2]).keys()


@pytest.mark.parametrize("kind", [layers.OwnForward, layers.OwnConvForward, layers.CallsSuper])
def test_a_subclass_calls_it_once_with_every_argument(kind):
    calls = []

    def op(*args):
        calls.append(len(args))
        return F.conv2d(*args)

    layer, x = kind(8, 8, 3), torch.randn(1, 8, 5, 5)
    expected = layer(x)
    assert torch.equal(cc.convert(layer, op=op)(x), expected)
    assert calls == [7]


@pytest.mark.parametrize(
    ("layer", "op", "shape"),
    [
        (nn.Conv1d(4, 6, 3, padding=1, padding_mode="reflect"), F.conv1d, (2, 4, 9)),
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), F.conv_transpose2d, (2, 4, 5, 3)),
        (nn.Conv2d(4, 6, 2, padding="valid"), F.conv2d, (4, 5, 3)),
    ],
)
def test_each_kind_of_layer_passes_its_own_functions_arguments(layer, op, shape):
    x = torch.randn(shape)
    expected = layer(x)
    assert torch.equal(cc.convert(layer, op=lambda *args: -op(*args))(x), -expected)
    assert not cc.compare(layer, x).ok
    assert cc.compare(cc.convert(layer, op=op), x, backward=True).ok


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_sound_op_passes_and_nothing_is_changed(dtype):
    model, x = cnn(dtype=dtype)
    with unchanged(cc.convert(model, op=unfolded), x):
        report = cc.compare(model, x, backward=True)
    assert (report.ok, report.not_compared) == (True, {}), report
    assert [len(layer.checks) for layer in report.layers] == [4, 3]


def test_a_wrong_op_is_blamed_in_the_layer_where_it_goes_wrong():
    model, x = three_layers()
    report = cc.compare(cc.convert(model, op=forgets_dilation), x, backward=True)
    assert failures(report) == [("1", "output"), ("1", "grad_input"), ("1", "grad_weight")]
    assert "FAILED: 1, output: forgets_dilation is off by" in str(report)


@pytest.mark.parametrize(
    ("op", "result", "words"),
    [
        (lambda *a: F.conv2d(*a)[..., 1:], "output", "[2, 8, 5, 3] on cpu, where PyTorch"),
        (lambda *a: F.conv2d(*a).double(), "output", "torch.float64"),
        (lambda *a: F.conv2d(*a).detach().numpy(), "output", "ndarray in place of a tensor"),
        (
            lambda x, *a: (F.conv2d(x.clone(), *a), x.data.zero_())[0],
            "output",
            "overwrites its input",
        ),
        (lambda *a: F.conv2d(*a) * 1.001, "output", "is off by"),
        (lambda x, w, *a: F.conv2d(x, w.detach(), *a), "grad_weight", "NoneType in place of"),
    ],
)
def test_each_way_of_being_wrong_is_named(op, result, words):
    model, x = three_layers()
    report = cc.compare(cc.convert(model[0], op=op), x, backward=True)
    assert failures(report)[0] == ("", result)
    assert words in str(report)


def test_an_op_that_raises_names_its_layer():
    model, x = three_layers()
    cc.convert(model, op=lambda *a: F.conv2d(*a) if a[5] == (1, 1) else 1 / 0)
    with pytest.raises(ZeroDivisionError, match="op of layer 1"):
        cc.compare(model, x)


def test_under_autocast_and_checkpointing():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    model, x = three_layers()
    with torch.autocast("cpu", torch.bfloat16):
        assert cc.compare(cc.convert(Checkpointed(*model), op=unfolded), x, backward=True).ok
        assert cc.compare(cc.convert(model, op=forgets_dilation), x).failed == ("1",)


def test_other_tools_neither_drop_it_nor_claim_it():
    model, x = three_layers()
    cc.convert(model.eval(), op=doubled, include=lambda name, _: name == "2")
    torch.testing.assert_close(cc.fuse(model, x)(x), model(x))
    assert "op" in quant.calibration_report(quant.calibrate(model, [x])).floating["2"]
    report = cc.explain(cc.convert(model), x)
    last = report.layers[2].passes
    assert {(str(one.site), one.fallback) for one in last} == {
        ("2", "it calls doubled, the op that convert gave it")
    }
    assert report.our_share == 1 - sum(one.flops for one in last) / report.flops < 1


def test_what_cannot_work_is_refused_before_anything_changes():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ConvTranspose2d(4, 4, 1))
    with pytest.raises(TypeError, match=r"1 would call op as F\.conv_transpose2d.*`include`"):
        cc.convert(model, op=unfolded)
    with pytest.raises(TypeError, match="must be a function"):
        cc.convert(model, op="conv2d")
    with pytest.raises(ValueError, match="give one of them"):
        cc.convert(model, op=doubled, precision=quant.Precision())
    assert not cc.conversion_report(model).converted


def test_an_op_for_inference_that_keeps_state():
    class ByNumpy(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, w, *rest):
            self.calls += 1
            return F.conv2d(x, torch.from_numpy(w.numpy()), *rest)

    model, x = three_layers()
    assert cc.compare(cc.convert(model, op=(op := ByNumpy())), x).ok
    assert op.calls == 0


def test_a_tensor_like_type_is_unwrapped_before_the_op_sees_it():
    layer, x = cc.convert(nn.Conv2d(8, 8, 3), op=unfolded), torch.randn(1, 8, 5, 5)
    assert torch.equal(layer(Scaled(x, 3)).value, layer(x))
    assert cc.compare(layer, Scaled(x, 3)).ok
    assert cc.explain(layer, Scaled(x, 3)).our_share == 0


def test_a_layer_inside_a_chosen_one_is_not_chosen():
    class Outer(layers.OwnForward):
        def forward(self, x):
            return super().forward(self.inner(x))

    layer, x = Outer(8, 8, 3), torch.randn(1, 8, 5, 5)
    layer.inner = nn.Conv2d(8, 8, 1)
    expected = 2 * layer(x)
    assert torch.equal(cc.convert(layer, op=doubled, include=lambda name, _: not name)(x), expected)
