"""The tools leave alone every tensor that a model reaches, however it reaches it."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import cutlass_conv as cc


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor


class Fields(dict):
    x = property(lambda self: self["x"])


class Model(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.conv, self.gain = cc.CutlassConv2d(8, 8, 1).half(), lambda: gain

    def forward(self, batch):
        return SimpleNamespace(y=self.conv(batch.x.mul_(2)) * self.gain())


@pytest.mark.parametrize("holder", [Batch, SimpleNamespace, Fields])
def test_inputs_closures_and_upstream_layers_are_untouched(device, holder):
    source, gain = (
        torch.ones(s, device=device).half().requires_grad_() for s in ((1, 8, 2, 2), ())
    )
    model, batch = Model(gain.exp()).to(device), holder(x=source * source)
    assert any("wgrad" in name for name in cc.warmup(model, batch))
    assert cc.compare(model, batch, backward=True).ok
    assert (source.grad, gain.grad) == (None, None)
    assert batch.x.unique().tolist() == [1]
    (batch.x * model.gain()).sum().backward()
    assert gain.grad > 0
