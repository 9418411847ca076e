"""Small models for the tools' tests, and a way to see that a tool left one alone."""

import copy
import random
from collections import OrderedDict
from contextlib import contextmanager

import torch
from torch import nn


def cnn(device="cpu", dtype=torch.float16):
    """A model in training mode with state of every kind, and an input for it."""
    layers = OrderedDict(
        act=nn.ReLU(inplace=True),
        first=nn.Conv2d(8, 16, 3, padding=1),
        norm=nn.BatchNorm2d(16),
        drop=nn.Dropout(0.1),
        second=nn.Conv2d(16, 8, (3, 2), bias=False),
    )
    return nn.Sequential(layers).to(device, dtype), torch.randn(2, 8, 7, 9).to(device, dtype)


@contextmanager
def unchanged(model, x):
    def facts():
        modules = [
            (type(m), m.training, set(vars(m)), len(m._forward_hooks)) for m in model.modules()
        ]
        tensors = [(id(t), t.requires_grad, t._version) for t in (*model.parameters(), x)]
        return modules, tensors, random.getstate()

    def values():
        grads = [t.grad for t in (*model.parameters(), x)]
        return copy.deepcopy([model.state_dict(), grads, x.detach(), torch.get_rng_state()])

    next(model.parameters()).grad = torch.ones_like(next(model.parameters()))
    before = facts(), values()
    yield
    assert facts() == before[0]
    torch.testing.assert_close(values(), before[1], rtol=0, atol=0)
