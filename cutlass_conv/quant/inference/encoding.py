"""The two 8-bit formats, and the layers' arithmetic written in PyTorch."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from cutlass_conv.errors import UnsupportedError
from cutlass_conv.generator.arch import Arch
from cutlass_conv.kernels.int8_fp8.routes import packing
from cutlass_conv.kernels.int8_fp8.spec import FIRST_ARCH
from cutlass_conv.ops import packing as weights
from cutlass_conv.ops.codes import stored_as
from cutlass_conv.ops.convolution import as_aten_wants
from cutlass_conv.ops.geometry import Geometry
from cutlass_conv.problem import DType

# PyTorch unfolds the whole batch for a float64 convolution, so it gets about this much at a time.
_UNFOLDED_ELEMENTS = 2**24


@dataclass(frozen=True)
class Encoding:
    dtype: torch.dtype
    # What holds the codes. An fp8 tensor would count as floating point, and get cast with a model.
    storage: torch.dtype
    kernel_type: DType
    largest: float

    def check_arch(self, arch: Arch) -> None:
        if arch.number < (first := FIRST_ARCH[self.kernel_type]):
            has_int8 = arch.number >= FIRST_ARCH[DType.S8]
            advice = "calibrate with dtype=torch.int8" if has_int8 else "run the model in float16"
            raise UnsupportedError(
                f"{self.dtype} layers need sm_{first} or later, and this is {arch.name}: {advice}"
            )

    def scale_for(self, peak: Tensor) -> Tensor:
        """What maps `peak` to the largest code. It is never too small to divide by."""
        return (peak.float() / self.largest).clamp(min=torch.finfo(torch.float32).tiny)

    def encode(self, values: Tensor, scale: Tensor) -> Tensor:
        return stored_as(values.float() * scale.reciprocal(), self.dtype).view(self.storage)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.view(self.dtype).float()


ENCODINGS = (
    Encoding(torch.int8, torch.int8, DType.S8, 127),
    Encoding(torch.float8_e4m3fn, torch.uint8, DType.E4M3, 448),
)
STORED_AS = {encoding.storage: encoding for encoding in ENCODINGS}


def encoding_of(dtype: torch.dtype) -> Encoding:
    for encoding in ENCODINGS:
        if encoding.dtype is dtype:
            return encoding
    raise ValueError(f"dtype must be torch.int8 or torch.float8_e4m3fn, got {dtype!r}")


def per_filter(values: Tensor, weight: Tensor) -> Tensor:
    """One value for each filter, shaped to broadcast against `weight`."""
    return values.view(-1, *[1] * (weight.dim() - 1))


def pack(codes: Tensor, groups: int) -> Tensor:
    """A weight as the kernels read it: channels last, padded, and with small groups joined."""
    return weights.pack(codes, packing(codes.shape[1] * groups, len(codes), groups)).movedim(1, -1)


def unpack(packed: Tensor, channels: int, groups: int) -> Tensor:
    return weights.unpack(packed.movedim(-1, 1), packing(channels, len(packed), groups))


def convolve_in_torch(
    input: Tensor,
    packed: Tensor,
    input_scale: Tensor | None,
    weight_scale: Tensor,
    bias: Tensor | None,
    input_offset: Tensor | None,
    geometry: Geometry,
    dtype: torch.dtype,
) -> Tensor:
    """What the kernels compute, with every sum exact. The input may already be codes."""
    encoding, channels = STORED_AS[packed.dtype], input.shape[1]
    weight = encoding.decode(unpack(packed, channels, geometry.groups)).double()
    unfolded = input.shape[1:].numel() * weight.shape[2:].numel()
    scale = weight_scale if input_scale is None else input_scale * weight_scale
    per_channel, results = (-1, *[1] * (input.dim() - 2)), []
    for images in input.split(max(1, _UNFOLDED_ELEMENTS // max(1, unfolded))):
        if input_scale is not None and images.dtype is not encoding.dtype:
            images = images if input_offset is None else images.float() - input_offset
            images = encoding.encode(images, input_scale)
        x, plain = as_aten_wants(encoding.decode(images).double(), geometry)
        sums = torch.ops.aten.convolution(x, weight, None, *plain)
        if encoding.dtype is torch.int8:
            sums = sums.round()  # a GPU may pick an algorithm that transforms its operands
        y = sums.float() * scale.view(per_channel)
        results.append((y if bias is None else y + bias.view(per_channel)).to(dtype))
    return torch.cat(results)
