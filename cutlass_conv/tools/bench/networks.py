"""The networks that the benchmark covers, and their layers as plain data."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from cutlass_conv.problem import output_extent, per_axis
from cutlass_conv.tools.bench.shapes import SHAPES, SHAPES_1D_3D

if TYPE_CHECKING:
    from torch import nn


class Layer(NamedTuple):
    """A number applies to every axis. A layer is 2D, unless its `size` is a tuple."""

    c: int
    k: int
    size: int | tuple[int, ...]
    taps: int | tuple[int, ...]
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1
    transposed: bool = False

    @property
    def input(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self.c, *((self.size,) * 2 if isinstance(self.size, int) else self.size)

    @property
    def rank(self) -> int:
        return len(self.input) - 1

    @property
    def weight(self) -> tuple[int, ...]:
        first, second = (self.c, self.k) if self.transposed else (self.k, self.c)
        return first, second // self.groups, *per_axis(self.taps, "taps", self.rank)

    @property
    def output(self) -> tuple[int, ...]:
        stride, pads, dilation = self.stride, 2 * self.padding, self.dilation
        return self.k, *(
            (size - 1) * stride - pads + dilation * (taps - 1) + 1
            if self.transposed
            else output_extent(size, taps, stride, pads, dilation)
            for size, taps in zip(self.input[1:], self.weight[2:], strict=True)
        )

    def macs(self, batch: int) -> int:
        pixels = (self.input if self.transposed else self.output)[1:]
        return batch * math.prod(pixels) * math.prod(self.weight)

    def __str__(self) -> str:
        unusual = zip("sdg", (self.stride, self.dilation, self.groups), strict=True)
        words = [f"{self.c}>{self.k}", "x".join(map(str, self.weight[2:]))]
        words += [f"{letter}{value}" for letter, value in unusual if value > 1]
        if any(self.padding != self.dilation * (taps // 2) for taps in self.weight[2:]):
            words.append(f"p{self.padding}")
        size = self.size if isinstance(self.size, int) else "x".join(map(str, self.size))
        return " ".join([*words, *["transposed"] * self.transposed, f"@{size}"])


@dataclass(frozen=True)
class Network:
    """`build` makes the model, with random weights. The first layer meets the image.

    With no `build`, only its layers are timed.
    """

    name: str
    layers: tuple[Layer, ...]
    build: Callable[[], nn.Module] | None
    needs: str | None = None  # the package that `build` imports
    most_batch: float = math.inf  # a larger batch is cut to this, to fit in memory


def _from_torchvision(name: str, **options: None) -> nn.Module:
    from torchvision.models import get_model

    return get_model(name, weights=None, **options)


def _network(name: str, model: str, **options: None) -> Network:
    layers = tuple(Layer(*shape) for shape in SHAPES[model])
    return Network(name, layers, partial(_from_torchvision, model, **options), "torchvision")


def _layers_only(name: str, most_batch: int) -> Network:
    layers = tuple(Layer(*shape) for shape in SHAPES_1D_3D[name])
    return Network(name, layers, None, most_batch=most_batch)


@dataclass(frozen=True)
class Decoder:
    """An autoencoder of diffusers, with random weights, and the latents that it decodes."""

    name: str
    kind: str
    config: Mapping[str, Any]
    latents: tuple[int, ...]

    def build(self) -> nn.Module:
        return getattr(import_module("diffusers"), self.kind)(**self.config)


_IMAGE_CONFIG = {
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
}
# One image of 1024x1024, and 17 frames of 480x832.
DECODERS = {
    one.name: one
    for one in (
        Decoder("image_decoder", "AutoencoderKL", _IMAGE_CONFIG, (1, 4, 128, 128)),
        Decoder("wan_decoder", "AutoencoderKLWan", {}, (1, 16, 5, 60, 104)),
    )
}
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
        _layers_only("wan_decoder", 1),
        _layers_only("dynunet", 2),
        _layers_only("hifigan", 16),
    )
}
