import itertools
import threading

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional as F

import cutlass_conv as cc
from tests.support import integers, kernels

FUNCTIONS = {
    "dense": (cc.conv2d, (2, 2, 4, 3), (3, 2, 2, 2), 3, {"padding": (1, 0)}),
    "strided and dilated": (cc.conv2d, (1, 2, 7, 5), (2, 2, 2, 2), 2, {"stride": 2, "dilation": 3}),
    "grouped": (cc.conv2d, (1, 4, 4, 3), (2, 2, 2, 2), 2, {"groups": 2, "stride": (2, 1)}),
    "depthwise": (cc.conv2d, (1, 2, 3, 4), (4, 1, 2, 2), 4, {"groups": 2, "padding": "same"}),
    "transposed": (cc.conv_transpose2d, (1, 2, 2, 3), (2, 2, 2, 2), 2, {"stride": 2}),
    "1d": (cc.conv1d, (2, 2, 6), (2, 2, 3), 2, {"stride": 2}),
}


def leaves(device, *shapes, dtype=torch.float16):
    return [integers(*shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]


@pytest.mark.slow
@pytest.mark.parametrize(("function", "x", "w", "k", "options"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_gradcheck_and_gradgradcheck(device, function, x, w, k, options):
    inputs = [torch.randn(s).to(device, torch.float64).requires_grad_() for s in (x, w, (k,))]

    def call(*tensors):
        return function(*tensors, **options)

    with cc.trace() as ran:
        assert gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(call, inputs, check_fwd_over_rev=True)
    assert any("wgrad_f64" in name for name in kernels(ran))


def passes(ran):
    found = {kind for kind in ("dgrad", "wgrad") for name in kernels(ran) if kind in name}
    sums = kernels(ran).count("reduce_f32_to_f16")  # wgrad ends with one, and so does the bias
    return found | ({"bias"} if sums > ("wgrad" in found) else set())


@pytest.mark.parametrize("mask", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_only_the_needed_gradients_are_computed(device, mask):
    tensors = leaves(device, (2, 8, 5, 5), (8, 8, 3, 3), (8,))
    wanted = set(itertools.compress(("dgrad", "wgrad", "bias"), mask))
    with cc.trace() as asked_for:
        torch.autograd.grad(cc.conv2d(*tensors).sum(), list(itertools.compress(tensors, mask)))
    with cc.trace() as required:
        cc.conv2d(*map(torch.Tensor.requires_grad_, tensors, mask)).sum().backward()
    assert passes(asked_for) == passes(required) == wanted


@pytest.mark.parametrize("bias_sizes", [None, [8], (8,)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_users_own_function(device, bias_sizes, transposed):
    geometry = [2], [1], [1], transposed, [int(transposed)], 2

    class Mine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, b):
            ctx.save_for_backward(x, w)
            return cc.convolution(x, w, b, *geometry)

        @staticmethod
        def backward(ctx, dy):
            x, w = ctx.saved_tensors
            return cc.convolution_backward(dy, x, w, bias_sizes, *geometry, ctx.needs_input_grad)

    tensors = leaves(device, (2, 8, 5, 6), (8, 4, 3, 3), (8,))
    exact = torch.ops.aten.convolution(*(t.double() for t in tensors), *geometry)
    ours, theirs = (torch.autograd.grad(y.sum(), tensors) for y in (Mine.apply(*tensors), exact))
    assert all(map(torch.equal, ours, theirs))


def test_the_functions_of_torch_nn_grad(device):
    x, w, dy = (integers(*s, device=device) for s in ((2, 8, 7, 6), (16, 4, 3, 2), (2, 16, 4, 4)))
    options = {"stride": 2, "padding": 1, "groups": 2}
    dx = torch.nn.grad.conv2d_input(x.shape, w.double(), dy.double(), **options)
    dw = torch.nn.grad.conv2d_weight(x.double(), w.shape, dy.double(), **options)
    assert torch.equal(cc.conv2d_input(x.shape, w, dy, **options), dx.half())
    assert torch.equal(cc.conv2d_weight(x, w.shape, dy, **options), dw.half())


def test_forward_saves_only_the_original_tensors(device):
    x, w = leaves(device, (2, 3, 5, 5), (8, 3, 3, 3))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        cc.conv2d(x, w)
    assert saved == [x.data_ptr(), w.data_ptr()]


def test_backward_uses_its_forwards_device_after_the_block():
    x, w = leaves("cpu", (2, 8, 5, 5), (8, 8, 3, 3))
    with cc.simulate("sm_80") as simulator:
        y = cc.conv2d(x, w)
    before = simulator.counters
    with cc.strict(), cc.trace() as ran:
        y.sum().backward()
    assert (simulator.counters - before).launches == len(ran.launches) > 0
    assert torch.equal(w.grad, torch.autograd.grad(F.conv2d(x.double(), w.double()).sum(), w)[0])


def test_blocks_cover_a_backward_pass_on_another_thread(device):
    loss = cc.conv2d(*leaves(device, (2, 8, 5, 5), (8, 8, 3, 3))).sum()
    with cc.trace() as ran:
        thread = threading.Thread(target=loss.backward)
        thread.start()
        thread.join()
    assert passes(ran) == {"dgrad", "wgrad"}


@pytest.mark.slow
def test_blocks_nest_and_unwind():
    x, w = integers(1, 8, 4, 4), integers(8, 8, 1, 1)
    with cc.trace() as outer, cc.simulate("sm_80"):
        with pytest.raises(KeyError), cc.simulate("sm_75"), cc.strict(), cc.trace() as inner:
            {}[cc.conv2d(x, w).shape]
        cc.conv2d(x, w)
    cc.conv2d(x, w)
    assert all("sm_75" in str(launch.ptx) for launch in inner.launches)
    assert outer.launches[: len(inner.launches)] == inner.launches
    assert "sm_80" in str(outer.launches[-1].ptx)
    assert outer.launches[-1].ptx.read_text().count(".entry") == 1
    assert not outer.fallbacks
    with pytest.raises(ValueError, match="sm_75, sm_80"), cc.simulate("sm_70"):
        pass
