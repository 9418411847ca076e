"""Subclasses of the kinds that real models have. A fresh process can import them."""

import torch
from torch import nn
from torch.nn import functional as F

import cutlass_conv as cc


class Plain(nn.Conv2d):
    def __init__(self, channels):
        super().__init__(channels, channels, 3)


class OwnForward(nn.Conv2d):
    def forward(self, x, gain=2):
        return F.conv2d(x, weight=self.weight * gain, bias=self.bias, padding=1)


class OwnConvForward(nn.Conv2d):
    def _conv_forward(self, input, weight, bias):
        return F.conv2d(input, -weight, bias)


class CallsSuper(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) + 1


class OwnTransposed(nn.ConvTranspose2d):
    def forward(self, x):
        return F.conv_transpose2d(x, -self.weight, self.bias)


class Nested(OwnForward):
    def __init__(self, *args):
        super().__init__(*args)
        self.first = OwnForward(self.in_channels, self.in_channels, 3)

    def forward(self, x):
        return super().forward(self.first(x))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def convolutions(model, x, **kwargs):
    """The result, and the number of convolution kernels that were launched for it."""
    with cc.trace() as ran, torch.no_grad():
        y = model(x, **kwargs)
    return y, sum(not launch.kernel.startswith(("copy", "reduce")) for launch in ran.launches)
