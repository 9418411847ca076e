import inspect

import pytest
import torch
from torch import nn

import cutlass_conv as cc
from tests.support import integers

PAIRS = [
    (cc.CutlassConv1d, nn.Conv1d),
    (cc.CutlassConv2d, nn.Conv2d),
    (cc.CutlassConvTranspose2d, nn.ConvTranspose2d),
]
MODES = ["zeros", "reflect", "replicate", "circular"]
# PyTorch warns of its own copy for "same" with an even filter.
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def assert_same_as_torch(pair, device, shape, *args, call=None, **kwargs):
    """Values and gradients equal those of PyTorch's module in float64. Returns forward's trace."""
    ours = pair[0](*args, **kwargs, device=device, dtype=torch.float16)
    theirs = pair[1](*args, **kwargs, dtype=torch.float64)
    theirs.load_state_dict({name: integers(*t.shape) for name, t in ours.state_dict().items()})
    ours.load_state_dict(theirs.state_dict())
    x = integers(*shape, device=device).requires_grad_()
    exact_x = x.detach().cpu().double().requires_grad_()
    with cc.trace() as ran:
        y = ours(x, **call or {})
    exact_y = theirs(exact_x, **call or {})
    dy = integers(*exact_y.shape)
    found = y, *torch.autograd.grad(y, [x, *ours.parameters()], dy.to(device))
    exact = exact_y, *torch.autograd.grad(exact_y, [exact_x, *theirs.parameters()], dy.double())
    for a, b in zip(found, exact, strict=True):
        assert torch.equal(a.cpu(), b.half())
    assert ran.launches
    return ran


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_constructor_initialisation_and_state_are_pytorchs(ours, theirs):
    assert inspect.signature(ours) == inspect.signature(theirs)
    made = []
    for kind in (ours, theirs):
        torch.manual_seed(1)
        made.append(kind(4, 6, 3, groups=2))
    torch.testing.assert_close(made[0].state_dict(), made[1].state_dict(), rtol=0, atol=0)
    assert vars(made[0]).keys() == vars(made[1]).keys()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", [(2, 1), "same", "valid"])
def test_conv2d_padding(device, mode, padding):
    options = {"padding": padding, "padding_mode": mode, "dilation": (1, 2)}
    assert_same_as_torch(PAIRS[1], device, (2, 8, 6, 7), 8, 16, (4, 3), **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", [2, "same"])
def test_conv1d_padding(device, mode, padding):
    assert_same_as_torch(PAIRS[0], device, (2, 8, 11), 8, 16, 4, padding=padding, padding_mode=mode)


def test_an_unbatched_input_without_bias(device):
    assert_same_as_torch(PAIRS[1], device, (8, 6, 7), 8, 16, 3, 2, 1, bias=False)


@pytest.mark.parametrize("size", [None, (9, 12), (2, 16, 10, 11)])
def test_transposed_output_size(device, size):
    call = {"output_size": size}
    assert_same_as_torch(PAIRS[2], device, (2, 8, 5, 6), 8, 16, 3, 2, 1, (1, 0), call=call)


def test_an_impossible_output_size_is_refused(device):
    layer = cc.CutlassConvTranspose2d(8, 8, 3, stride=2, device=device)
    with pytest.raises(ValueError, match="valid sizes"):
        layer(torch.zeros(1, 8, 5, 5, device=device), output_size=(20, 20))


@pytest.mark.parametrize(("mode", "copied"), [("zeros", []), ("reflect", [2 * 8 * 8 * 9])])
def test_a_border_that_has_to_be_made_is_listed_as_a_copy(device, mode, copied):
    layer = cc.CutlassConv2d(8, 8, 3, padding=1, padding_mode=mode).to(device, torch.float16)
    with cc.trace() as ran:
        layer(integers(1, 8, 6, 7, device=device))
    assert [made.bytes for made in ran.copies if made.reason == "padding"] == copied


def test_cpu_tensors_go_to_pytorch():
    layer, x = cc.CutlassConv2d(3, 4, 3), torch.randn(1, 3, 5, 5)
    with cc.trace() as ran:
        assert torch.equal(layer(x), nn.functional.conv2d(x, layer.weight, layer.bias))
    assert (len(ran.launches), len(ran.fallbacks)) == (0, 1)


def test_fx_traces_through_the_modules(device):
    model = nn.Sequential(cc.CutlassConv2d(8, 8, 3, padding=1, padding_mode="reflect"))
    model, x = model.to(device, torch.float16), integers(1, 8, 6, 7, device=device)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))
