"""Subclasses of PyTorch's convolution modules that hold nothing besides their parameters."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cutlass_conv.ops.context import state
from cutlass_conv.ops.functional import conv1d, conv2d, conv_transpose2d
from cutlass_conv.planning.plan import Copy


class CutlassConv2d(nn.Conv2d):
    """`torch.nn.Conv2d` on CUTLASS kernels.

    >>> CutlassConv2d(8, 16, 3, padding="same")(torch.randn(1, 8, 5, 7)).shape
    torch.Size([1, 16, 5, 7])
    """

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = _padded(self, input), (0, 0)
        return conv2d(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class CutlassConv1d(nn.Conv1d):
    """`torch.nn.Conv1d` on CUTLASS kernels.

    >>> CutlassConv1d(8, 16, 5)(torch.randn(1, 8, 20)).shape
    torch.Size([1, 16, 16])
    """

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = _padded(self, input), (0,)
        return conv1d(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class CutlassConvTranspose2d(nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on CUTLASS kernels.

    >>> layer = CutlassConvTranspose2d(8, 16, 3, stride=2)
    >>> layer(torch.randn(1, 8, 5, 5), output_size=(12, 11)).shape
    torch.Size([1, 16, 12, 11])
    """

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f"a transposed convolution pads with zeros, not {self.padding_mode!r}")
        stride, padding, dilation = self.stride, self.padding, self.dilation
        assert not isinstance(padding, str)
        extra = self.output_padding
        if output_size is not None:
            axes = list(stride), list(padding), list(self.kernel_size)
            extra = tuple(self._output_padding(input, output_size, *axes, 2, list(dilation)))
        weight, bias = self.weight, self.bias
        return conv_transpose2d(input, weight, bias, stride, padding, extra, self.groups, dilation)


def _padded(layer: nn.Conv1d | nn.Conv2d, input: Tensor) -> Tensor:
    """Kernels read zeros beyond the input, so any other border has to be made."""
    padded = F.pad(input, layer._reversed_padding_repeated_twice, mode=layer.padding_mode)
    if not torch.compiler.is_compiling():
        for record in state.traces:
            record.copies.append(Copy("input", "padding", padded.numel() * padded.element_size()))
    return padded
