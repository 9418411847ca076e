"""Small networks to train, and the check of a compiled step against the same one in eager mode."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from cutlass_conv.nn.fusion import backend


class Residual(nn.Module):
    def __init__(self, c, k, stride, norm, activation):
        super().__init__()
        first, second = nn.Conv2d(c, k, 3, stride, 1, bias=False), nn.Conv2d(k, k, 1)
        self.branch = nn.Sequential(first, norm(k), activation(), second, norm(k))
        self.shortcut, self.activation = nn.Identity(), activation()
        if stride > 1:
            self.shortcut = nn.Sequential(nn.Conv2d(c, k, 1, stride, bias=False), norm(k))

    def forward(self, x):
        return self.activation(self.branch(x) + self.shortcut(x))


def residual_network(norm=nn.BatchNorm2d, activation=nn.ReLU):
    stem = nn.Conv2d(8, 16, 3, padding=1), norm(16), activation(), nn.MaxPool2d(3, 2, 1)
    blocks = (Residual(16, 16, stride, norm, activation) for stride in (1, 2, 1))
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def step(model, x, loss=None):
    """The results, all the gradients, and the buffers afterwards."""
    model.zero_grad()
    x = x.clone().requires_grad_()
    torch.manual_seed(1)
    results = tree_leaves(model(x * 1))
    (loss(results, x) if loss else sum(one.double().sin().sum() for one in results)).backward()
    gradients = [x.grad, *(parameter.grad for parameter in model.parameters())]
    return [one.detach() for one in results], gradients, [one.clone() for one in model.buffers()]


def assert_trains_alike(model, shapes, loss=None, device="cpu", **options):
    """In float64, where only a fault can show."""
    model = model.to(device, torch.float64)
    reference, compiled = copy.deepcopy(model), torch.compile(model, backend=backend, **options)
    for shape in shapes:
        x = torch.randn(shape, dtype=torch.float64).to(device)
        found, expected = (step(one, x, loss) for one in (compiled, reference))
        # AOTAutograd gives zeros for a gradient that no result depends on.
        found[1][:] = [
            a if b is not None or a is None or a.any() else None
            for a, b in zip(found[1], expected[1], strict=True)
        ]
        torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-9)
        for a, b in zip(found[0], expected[0], strict=True):
            assert a.is_contiguous() == b.is_contiguous()
    return compiled


def distance(found, exact):
    """Over a list of tensors, relative to their norm."""
    found, exact = (
        torch.cat([one.flatten().double().cpu() for one in each]) for each in (found, exact)
    )
    return ((found - exact).norm() / exact.norm()).item()
