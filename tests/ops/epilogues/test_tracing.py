"""What an epilogue may do, and what it means. These run the expression in PyTorch."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cutlass_conv as cc
from cutlass_conv.expression import ARITY, Expression, parse
from cutlass_conv.ops.epilogues.tracing import trace
from tests.ops.epilogues.functions import FUNCTIONS


class Rounding(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: y.round())
    backward = staticmethod(lambda ctx, grad: grad)


def operands():
    shapes = (2, 3, 5, 4), (4, 3, 1, 1), (4, 1, 1)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_those_of_the_function_itself(name):
    (x, w, t), function = operands(), FUNCTIONS[name]
    found = cc.fused_conv2d(x, w, epilogue=function, operands=(t,))
    expected = function(F.conv2d(x, w), t).double().expand_as(found)
    torch.testing.assert_close(found, expected, equal_nan=True)
    if expected.requires_grad:
        ours, theirs = (
            torch.autograd.grad(y.sum(), (x, w, t), materialize_grads=True)
            for y in (found, expected)
        )
        torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_those_functions_reach_every_operation():
    texts = (trace(one, [torch.ones(1)], torch.float64).expression for one in FUNCTIONS.values())
    used = {name for text in texts for name, *_ in parse(text).statements}
    assert set(ARITY) - used == {"fma", "channel_sum"}  # which only our own steps use


def test_in_place_steps_change_every_name_for_the_value():
    def function(y, t):
        alias, copy, detached = y, y.clone(), y.detach()
        y += t
        y.mul_(2)
        F.relu(y, inplace=True)
        return alias - copy + 3 * detached

    x, w, t = (one.detach() for one in operands())
    found = cc.fused_conv2d(x, w, epilogue=function, operands=(t,))
    torch.testing.assert_close(found, function(F.conv2d(x, w), t))


def test_a_closure_is_read_on_every_call():
    (x, w, t), settings, prelu = operands(), {"gain": 2.0}, nn.PReLU(4).double()

    def function(y):
        return prelu(t.where(y > 0, y) + t.to(y) * y * settings["gain"])

    for settings["gain"] in (2.0, -3.0):
        torch.testing.assert_close(
            cc.fused_conv2d(x, w, epilogue=function), function(F.conv2d(x, w))
        )


def test_a_compiled_graph_does_not_drop_a_custom_backward():
    def run(x, w, function):
        return cc.fused_conv2d(x, w, epilogue=lambda y: function(y))

    (x, w, _), compiled = operands(), torch.compile(run, backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match=r"autograd\.Function"):
        compiled(x, w, Rounding.apply)
    assert torch.equal(compiled(x, w, torch.round), F.conv2d(x, w).round())
    with torch.no_grad():
        assert torch.equal(run(x, w, Rounding.apply), F.conv2d(x, w).round())


def test_a_changed_constant_leaves_the_expression_as_it_was():
    first, second = (trace(lambda y, c: y * c + 1, [c], torch.float32) for c in (2, 0.5))
    assert first.expression == second.expression == "1;mul y c0;add v0 c1;return v1"
    assert (first.constants, second.constants) == ([2, 1], [0.5, 1])


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda y, t: y.sum(), "Tensor.sum"),
        (lambda y, t: torch.softmax(y, 1), "softmax"),
        (lambda y, t: F.dropout(y), "dropout"),
        (lambda y, t: torch.max(y), "max over a dimension"),
        (lambda y, t: y.min(dim=1), "min over a dimension"),
        (lambda y, t: y * t[:, None], "indexing"),
        (lambda y, t: y * y.shape[1], "Tensor.shape"),
        (lambda y, t: y if y > 0 else t, "branch.*torch.where"),
        (lambda y, t: math.exp(y), "math module"),
        (lambda y, t: y % 2, "mod"),
        (lambda y, t: y // 2, "floordiv"),
        (lambda y, t: y.round(decimals=2), "round.*decimals"),
        (lambda y, t: y.half(), "Tensor.half"),
        (lambda y, t: y.to(torch.int8), "conversion to torch.int8"),
        (lambda y, t: Rounding.apply(y), "autograd.Function.*detach"),
        (torch.no_grad()(lambda y, t: y.round()), "no_grad"),
        (torch.no_grad()(lambda y, t: y.clone()), "no_grad"),
        (lambda y, t: y.detach().clamp_(0, 1), "detached"),
        (lambda y, t: (y * (c := torch.ones(1)), y * c.add_(1)), "changed in place"),
        (lambda y, t: y & t, "bitwise"),
        (lambda y, t: t.add_(y), "in place on an operand"),
        (lambda y, t: torch.add(y, t, out=t), "add.*out"),
        (lambda y, t: torch.cat([y, y]), "cat"),
        (lambda y, t: F.leaky_relu(y, t), "settings of leaky_relu"),
    ],
)
def test_what_cannot_be_compiled_is_named(function, named):
    x, w, t = operands()
    with pytest.raises(cc.UnsupportedError, match=named):
        cc.fused_conv2d(x, w, epilogue=function, operands=(t,))


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"epilogue": "relu"}, TypeError, "must be a function"),
        ({"operands": (1,)}, TypeError, "pass epilogue"),
        ({"epilogue": torch.add, "operands": torch.ones(4)}, TypeError, "must be a tuple"),
        ({"epilogue": torch.add, "operands": ("1",)}, TypeError, "tensors and numbers"),
        ({"epilogue": lambda y: None}, TypeError, "one or two tensors.*NoneType"),
        ({"epilogue": lambda y: (y, y, y)}, TypeError, "one or two tensors"),
        ({"epilogue": torch.add, "operands": (torch.ones(3),)}, RuntimeError, r"\[4, 1, 1\]"),
        ({"epilogue": torch.add, "operands": (torch.ones(1).int(),)}, RuntimeError, "int32"),
        ({"epilogue": lambda *t: sum(t), "operands": [*torch.ones(9)]}, cc.UnsupportedError, "8"),
        ({"epilogue": lambda y: (y, y), "out": torch.ones(1)}, TypeError, "each of the 2"),
        ({"out": torch.ones(2, 4, 5, 5).double()}, RuntimeError, "expected out of size"),
        ({"out": torch.ones(2, 4, 5, 4)}, RuntimeError, "out type"),
        ({"out": torch.ones(1).double().expand(2, 4, 5, 4)}, RuntimeError, "single memory"),
    ],
)
@pytest.mark.parametrize("place", ["PyTorch", "kernels"])
def test_bad_input_raises_before_any_launch(given, error, message, place, request):
    device = request.getfixturevalue("device") if place == "kernels" else "cpu"
    x, w, _ = (t.detach().to(device) for t in operands())
    if device != "cpu" and x.is_cuda:
        given = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, given)
    with cc.trace() as ran, pytest.raises(error, match=message):
        cc.fused_conv2d(x, w, **given)
    assert not ran.launches


@pytest.mark.parametrize(
    "text",
    [
        "1;system y;return v0",
        "1;relu y);return v0",
        "1;relu v0;return v0",
        "1;add y;return v0",
        "1;relu t0\n;return v0",
        "1;return y y y",
        "1;relu y",
        "2;return y",
    ],
)
def test_only_a_well_formed_expression_gets_near_the_compiler(text):
    with pytest.raises(ValueError, match="epilogue"):
        parse(text)


def test_the_text_is_the_stored_form():
    expression = Expression((("mul", "y", "t0"), ("add", "v0", "c0")), ("v1", "y"))
    assert str(expression) == "1;mul y t0;add v0 c0;return v1 y"
    assert parse(str(expression)) == expression
