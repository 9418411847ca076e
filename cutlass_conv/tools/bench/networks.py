"""The networks that the benchmark covers, and their layers as plain data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from cutlass_conv.problem import output_extent
from cutlass_conv.tools.bench.shapes import SHAPES

if TYPE_CHECKING:
    from torch import nn


class Layer(NamedTuple):
    """A square filter on a square image."""

    c: int
    k: int
    size: int
    taps: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1

    @property
    def out(self) -> int:
        return output_extent(self.size, self.taps, self.stride, 2 * self.padding, self.dilation)

    def macs(self, batch: int) -> int:
        return batch * self.out**2 * self.k * self.c // self.groups * self.taps**2

    def __str__(self) -> str:
        unusual = zip("sdg", (self.stride, self.dilation, self.groups), strict=True)
        words = [f"{self.c}>{self.k}", f"{self.taps}x{self.taps}"]
        words += [f"{letter}{value}" for letter, value in unusual if value > 1]
        if self.padding != self.dilation * (self.taps // 2):
            words.append(f"p{self.padding}")
        return " ".join([*words, f"@{self.size}"])


@dataclass(frozen=True)
class Network:
    """`build` makes the model, with random weights. The first layer meets the image."""

    name: str
    layers: tuple[Layer, ...]
    build: Callable[[], nn.Module]
    needs: str | None = None  # the package that `build` imports


def _from_torchvision(name: str, **options: None) -> nn.Module:
    from torchvision.models import get_model

    return get_model(name, weights=None, **options)


def _network(name: str, model: str, **options: None) -> Network:
    layers = tuple(Layer(*shape) for shape in SHAPES[model])
    return Network(name, layers, partial(_from_torchvision, model, **options), "torchvision")


NETWORKS = {
    network.name: network
    for network in (
        _network("resnet50", "resnet50"),
        _network("resnext50", "resnext50_32x4d"),
        _network("mobilenet_v2", "mobilenet_v2"),
        _network("convnext_tiny", "convnext_tiny"),
        _network("vgg16", "vgg16"),
        # Its images are 321 wide: at 224 a dilation of 36 would reach nothing but padding. The
        # option stops a download.
        _network("deeplabv3", "deeplabv3_resnet50", weights_backbone=None),
    )
}
