"""A small CNN learns scikit-learn's digits on our kernels, in step with PyTorch."""

import copy
from dataclasses import replace

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import cutlass_conv as cc
from cutlass_conv.dispatch import choice
from cutlass_conv.kernels.pointwise import moments
from cutlass_conv.nn.fusion import backend
from cutlass_conv.ops.convolution import Backward
from cutlass_conv.ops.operator import OPERATORS
from cutlass_conv.problem import DType, Pass
from cutlass_conv.tools.check.exactness import fp32_as
from tests.support import kernels

BATCH = 32


def network():
    """Smooth activations: behind a ReLU, one flipped sign would send two runs apart."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16, momentum=0.4), nn.SiLU()),
        *(
            nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(32, momentum=0.4),
            nn.SiLU(),
        ),
        *(nn.Conv2d(32, 32, 3, padding=1, groups=4), nn.SiLU()),
        *(nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.SiLU()),
        *(nn.Flatten(), nn.Linear(512, 10)),
    )


@pytest.fixture(scope="module")
def digits():
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    return images[order], torch.tensor(data.target)[order]


def train(model, digits, steps):
    """The loss at each step, and how far each convolution's weight moved."""
    images, labels = (t.to(model[0].weight.device) for t in digits)
    weights = [layer.weight for layer in model if isinstance(layer, nn.Conv2d)]
    start = [weight.detach().clone() for weight in weights]
    # Plain SGD: Adam would hide a gradient of the wrong size.
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9), []
    for step in range(steps):
        batch = slice(step * BATCH, (step + 1) * BATCH)
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / steps)
        loss = F.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses), [
        (w.detach() - s).cpu() for w, s in zip(weights, start, strict=True)
    ]


def assert_tracks_pytorch(device, digits, steps, is_fused=False):
    reference = network()
    model = cc.convert(copy.deepcopy(reference)).to(device)
    if is_fused:
        torch.compiler.reset()
        model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    with fp32_as(DType.TF32), cc.trace() as ran:
        losses, changes = train(model, digits, steps)
    expected_losses, expected_changes = train(reference, digits, steps)
    for change, expected in zip(changes, expected_changes, strict=True):
        assert (change - expected).norm() < 0.01 * expected.norm(), "weight changes differ"
    torch.testing.assert_close(losses, expected_losses, rtol=0.01, atol=0.002)
    for found, expected in zip(model.buffers(), reference.buffers(), strict=True):
        assert (found.cpu() - expected).float().norm() < 0.005 * expected.float().norm(), (
            "statistics differ"
        )
    return model, ran


def test_the_network_learns_as_it_does_on_pytorch(device, digits):
    model, ran = assert_tracks_pytorch(device, digits, steps=45)
    for part in ("fprop", "strided_dgrad", "wgrad", "depthwise"):
        assert any(part in name for name in kernels(ran))
    images, labels = (t[-300:].to(device) for t in digits)
    with torch.no_grad():
        assert (model.eval()(images).argmax(1) == labels).float().mean() > 0.8


@pytest.mark.parametrize("groups", [1, 4, 32])
def test_a_wgrad_that_drops_one_image_fails(device, digits, monkeypatch, groups):
    def shortened(task):
        if getattr(task, "kind", None) is not Pass.WGRAD or task.problem.groups != groups:
            return task
        n = task.problem.n - 1
        x, y = task.x.narrow(0, 0, n), task.y.narrow(0, 0, n)
        return replace(task, problem=replace(task.problem, n=n), x=x, y=y)

    def request(*args, right=Backward.request):
        made = right(*args)
        return replace(made, tasks=tuple(map(shortened, made.tasks)))

    monkeypatch.setattr(Backward, "request", request)
    monkeypatch.setattr(
        OPERATORS[torch.ops.cutlass_conv.convolution_backward.default], "_plans", {}
    )
    with pytest.raises(AssertionError, match="weight changes differ"):
        assert_tracks_pytorch(device, digits, steps=5)


@pytest.mark.slow
def test_so_does_the_fused_network(device, digits):
    _, ran = assert_tracks_pytorch(device, digits, steps=45, is_fused=True)
    assert {"merge_moments_f32", "merge_gradients_f32"} <= set(kernels(ran))


@pytest.mark.slow
def test_statistics_that_miss_one_tile_fail(device, digits, monkeypatch):
    def shortened(draft, slots, *rest, right=moments.add_merge):
        right(draft, slots.narrow(1, 0, slots.shape[1] - 1), *rest)

    monkeypatch.setattr(moments, "add_merge", shortened)
    monkeypatch.setattr(choice, "_choose", choice._choose.__wrapped__)
    for operator in OPERATORS.values():
        monkeypatch.setattr(operator, "_plans", {})
    with pytest.raises(AssertionError, match="differ"):
        assert_tracks_pytorch(device, digits, steps=5, is_fused=True)
