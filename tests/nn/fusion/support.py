"""Small models, and the check that every rewritten one has to pass."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from cutlass_conv.nn.fusion import fuse


def with_statistics(model):
    """Eval mode, and batch norms that are far from the identity."""
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 2)
            if module.weight is not None:
                module.weight.data.uniform_(0.5, 1.5)
                module.bias.data.normal_(0, 0.3)
    return model.eval()


class Net(nn.Module):
    """Two convolutions and two batch norms of 8 channels, wired by `wiring(self, x)`."""

    def __init__(self, wiring, **members):
        super().__init__()
        self.wiring = wiring
        self.a, self.b = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1, bias=False)
        self.bn, self.other_bn = nn.BatchNorm2d(8), nn.BatchNorm2d(8)
        for name, member in members.items():
            setattr(self, name, member)
        with_statistics(self)

    def forward(self, x):
        return self.wiring(self, x)


class Block(Net):
    def forward(self, x):
        out = self.other_bn(self.b(self.bn(self.a(x)).relu_()))
        out += x
        return out.relu_()


def block():
    return Block(None)


def images(*shape, **options):
    return torch.randn(*(shape or (2, 8, 6, 5)), **options)


def assert_same(rewritten, model, x, tolerance=2e-5):
    """Values, shapes, strides, and what the call does to its input."""
    ours, theirs = x.clone(), x.clone()
    with torch.no_grad():
        torch.manual_seed(1)
        found = tree_leaves(rewritten(ours))
        torch.manual_seed(1)
        expected = tree_leaves(model(theirs))
    for got, wanted in zip((*found, ours), (*expected, theirs), strict=True):
        limit = tolerance * wanted.abs().max().item()
        torch.testing.assert_close(got, wanted, rtol=0, atol=limit)
        assert _strides(got) == _strides(wanted)


def _strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def checked(model, shapes=((2, 8, 6, 5), (3, 8, 7, 9), (4, 8, 5, 4)), formats=False):
    """Fuse for the first shape, and compare on all. The others share a capture with symbols."""
    reference = copy.deepcopy(model)
    fused = fuse(model, images(*shapes[0]))
    for shape in shapes:
        assert_same(fused, reference, images(*shape))
    if formats:
        assert_same(fused, reference, images(*shapes[0]).to(memory_format=torch.channels_last))
    return fused


def steps(fused):
    return [" ".join(fusion.steps) for fusion in fused.report.fused]


def left(fused):
    return [one.what for one in fused.report.unfused if one.bytes]
