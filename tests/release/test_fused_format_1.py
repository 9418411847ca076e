"""A fused `state_dict` of format 1 holds a weight, a scale and a bias for each layer, and not the
batch norms that they came from. These are such dictionaries for every kind of source."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm
from torchvision.ops import FrozenBatchNorm2d

import cutlass_conv as cc
from tests.nn.fusion.support import Net


def layer(name, scale):
    vectors = {"bias": torch.randn(8)} | ({} if scale is None else {"scale": scale})
    parts = {"weight": torch.randn(8, 8, 3, 3), **vectors}
    return {f"layers.{name}.{key}": value for key, value in parts.items()}


def apply(state, name, x):
    weight, scale, bias = (state.get(f"layers.{name}.{key}") for key in ("weight", "scale", "bias"))
    y = F.conv2d(x, weight, padding=1)
    return (y if scale is None else y * scale[:, None, None]) + bias[:, None, None]


SIGNED, POSITIVE = torch.linspace(-2, 2, 8), torch.linspace(0.1, 9, 8)
KINDS = {
    "batch norm": (lambda m, x: m.bn(m.a(x)), SIGNED),
    "two batch norms": (lambda m, x: m.other_bn(m.bn(m.a(x))), SIGNED),
    "no affine": (lambda m, x: m.plain(m.a(x)), POSITIVE),
    "frozen": (lambda m, x: m.frozen(m.a(x)), SIGNED),
    "layer scale": (lambda m, x: m.a(x) * m.bn.weight.view(8, 1, 1), SIGNED),
    "bias alone": (lambda m, x: m.a(x), None),
    "weight norm": (lambda m, x: m.a(x), None),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_sources_get_values_that_fold_to_the_stored_vectors(kind):
    wiring, scale = KINDS[kind]
    members = {"plain": nn.BatchNorm2d(8, affine=False), "frozen": FrozenBatchNorm2d(8)}
    model, x = Net(lambda m, x: (2 * wiring(m, x)).relu(), **members), torch.randn(2, 8, 6, 5)
    if kind == "weight norm":
        weight_norm(model.a)
    state = {"format_version": torch.tensor(1), **layer("a", scale)}
    fused, other = cc.fuse(model, x), cc.fuse(model, x)
    fused.load_state_dict(state)
    other.load_state_dict(fused.state_dict())
    for each in (fused, other):
        torch.testing.assert_close(each(x), 2 * apply(state, "a", x).relu(), rtol=1e-4, atol=1e-3)


def test_a_layer_that_is_called_with_two_batch_norms():
    model, x = Net(lambda m, x: m.other_bn(m.a(m.bn(m.a(x)).relu()))), torch.randn(2, 8, 6, 5)
    state = {"format_version": torch.tensor(1), **layer("a", SIGNED), **layer("a_call2", POSITIVE)}
    state["layers.a_call2.weight"] = state["layers.a.weight"]
    fused = cc.fuse(model, x)
    fused.load_state_dict(state)
    expected = apply(state, "a_call2", apply(state, "a", x).relu())
    torch.testing.assert_close(fused(x), expected, rtol=1e-4, atol=1e-2)


def test_a_scale_keeps_its_precision_in_a_half_model():
    x = torch.randn(2, 8, 6, 5).half()
    fused = cc.fuse(Net(KINDS["batch norm"][0]).half(), x)
    state = {"format_version": torch.tensor(1), **layer("a", 1e6 * POSITIVE)}
    state["layers.a.weight"] = (state["layers.a.weight"] * 1e-4).half()
    fused.load_state_dict(state)
    scale = fused.bn.weight * (fused.bn.running_var + fused.bn.eps).rsqrt()
    torch.testing.assert_close(scale, 1e6 * POSITIVE)


@pytest.mark.parametrize(("name", "scale"), [("b", None), ("a", SIGNED)])
def test_what_the_model_cannot_hold_is_refused(name, scale):
    fused = cc.fuse(Net(KINDS["bias alone"][0]), torch.randn(2, 8, 6, 5))
    with pytest.raises(RuntimeError, match="format 1, and nothing in this model folds to"):
        fused.load_state_dict({"format_version": torch.tensor(1), **layer(name, scale)})
