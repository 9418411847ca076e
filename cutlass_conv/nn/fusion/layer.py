"""A convolution and the steps fused into it, as a pickle of the first release holds them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cutlass_conv.nn.fusion.packing import choose_packing
from cutlass_conv.nn.fusion.runtime import EpilogueConfig, convolve, wide_type
from cutlass_conv.ops.layout import packed
from cutlass_conv.ops.packing import pack, unpack
from cutlass_conv.pickling import Field, Versioned
from cutlass_conv.planning.grouping import STEM_CHANNELS, GroupPacking


class FusedLayer(Versioned, nn.Module):
    """A convolution with a packed weight, an fp32 scale and bias, and an activation.

    Its `state_dict` has the weight in PyTorch's shape, since packing depends on the dtype.
    """

    window: tuple
    groups: int
    in_channels: int
    epilogue: EpilogueConfig
    packing: GroupPacking
    weight: nn.Parameter
    _pickled: ClassVar = {
        "window": Field("window"),
        "groups": Field("groups"),
        "in_channels": Field("in_channels"),
        "epilogue": Field("epilogue", EpilogueConfig._asdict, lambda data: EpilogueConfig(**data)),
        "packing": Field("packing", GroupPacking._asdict, lambda data: GroupPacking(**data)),
    }

    def forward(
        self, input: Tensor, residual: Tensor | None = None, channels_last: bool = True
    ) -> Tensor:
        if input.dim() != 4 or input.shape[1] != self.in_channels:
            if input.dim() == 3 and residual is None:
                return self.forward(input[None], None, channels_last)[0]
            raise RuntimeError(
                f"expected a 4D input with {self.in_channels} channels, got {list(input.shape)}"
            )
        groups, joined, channels, padded, _ = self.packing
        # The planner pads a stem's input only for a kernel that needs it.
        is_stem = self.groups == 1 and channels < padded == STEM_CHANNELS
        if padded != channels and not is_stem:
            parts = input.movedim(1, 3).unflatten(3, (groups, channels))
            input = packed(parts, padded).flatten(3).movedim(3, 1)
        # `Module.__getattr__` would take a microsecond for each of these.
        weight: Any = self._parameters.get("weight")
        if weight is None:  # a replica of `DataParallel` holds it as a plain attribute
            weight = self.weight
        vectors = self._buffers["scale"], self._buffers["bias"]
        diagonal = (channels // joined, len(weight) // self.groups) if joined > 1 or is_stem else ()
        settings = self.window, groups, self.epilogue, channels_last, diagonal
        return convolve(input, weight, vectors, residual, *settings)

    def extra_repr(self) -> str:
        k, _, r, s = self.weight.shape
        stride, padding, dilation, _ = self.window
        return (
            f"{self.in_channels}, {k}, kernel_size={(r, s)}, stride={stride}, "
            f"padding={padding or 'same'}, dilation={dilation}, groups={self.groups}, "
            f"activation={self.epilogue.activation}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> FusedLayer:
        """`.half()` leaves the scale and bias in fp32, and packs the weight for its new type."""
        weight = fn(self.weight.data)
        if weight.dtype != self.weight.dtype:
            weight = unpack(weight, self.packing)
            self.packing = choose_packing(weight, self.groups)
            weight = pack(weight, self.packing)
        self.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last), False)
        wide = wide_type(weight.dtype)
        for name, old in self._buffers.items():
            if old is not None:
                new = fn(old)
                self._buffers[name] = new if new.dtype == wide else old.to(new.device, wide)
        return self

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = unpack(self.weight.detach(), self.packing)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *rest: Any) -> None:
        key, (k, _, r, s) = prefix + "weight", self.weight.shape
        if key in state_dict:
            shape = k, self.in_channels // self.groups, r, s
            if state_dict[key].shape != shape:
                got = list(state_dict[key].shape)
                raise RuntimeError(f"size mismatch for {key}: expected {list(shape)}, got {got}")
            state_dict = state_dict | {key: pack(state_dict[key], self.packing)}
        super()._load_from_state_dict(state_dict, prefix, *rest)
