"""The layers of a calibrated model."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from cutlass_conv.errors import UnsupportedError
from cutlass_conv.ops.autograd import total
from cutlass_conv.ops.context import with_pins
from cutlass_conv.ops.geometry import empty_result, is_channels_last
from cutlass_conv.ops.layers import ConvertedLayer, padded
from cutlass_conv.ops.routing import autocast, is_exporting, is_exporting_to_onnx
from cutlass_conv.pickling import Field, Versioned
from cutlass_conv.problem import named_padding
from cutlass_conv.quant.inference.convolution import RANGED, narrow_convolution, offset_convolution
from cutlass_conv.quant.inference.encoding import STORED_AS, encoding_of, pack, per_filter, unpack
from cutlass_conv.quant.inference.read_only import FROZEN, read_only

# The version of the `state_dict`: what the buffers mean, and how `codes` is packed. A layer with a
# zero point has the second, so that a loader that drops unknown keys cannot lose it unseen.
FORMAT_VERSION, _WITH_OFFSET = 1, 2
_OPTIONAL = "input_limits", "input_offset", "offset_bias"  # a checkpoint says which a layer has


class NarrowConv(Versioned, nn.Module):
    """The base of the int8 and fp8 layers of each rank. `NarrowConv2d` describes the arguments."""

    source: ClassVar[type[nn.Module]]  # the floating-point layer that it is made from
    codes: Tensor
    weight_scale: Tensor
    input_scale: Tensor
    format_version: Tensor
    bias: Tensor | None
    input_limits: Tensor | None  # where a trained format saturates, if the codes reach further
    input_offset: Tensor | None  # the value that code 0 stands for, if it is not zero
    offset_bias: Tensor | None  # what each filter makes of that value
    sum_range: Tensor | None  # the largest magnitude of a sum of codes, as `calibrate` saw them
    _ranged_at: str | None = None  # `_input_grid` then. Dynamo keeps text constant
    _pickled: ClassVar = {
        "ranged_at": Field("_ranged_at"),
        "border": Field("_border"),
        "float_dtype": Field("_float_dtype"),
        "channels_last": Field("_channels_last"),
    }

    def __init__(
        self,
        conv: _ConvNd,
        input_peak: float,
        dtype: torch.dtype = torch.int8,
        *,
        weight: Tensor | None = None,
        weight_scale: Tensor | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(conv, self.source):
            raise TypeError(
                f"{type(self).__name__} is made from a {self.source.__name__}, got {conv!r}"
            )
        encoding, weight = encoding_of(dtype), (conv.weight if weight is None else weight).detach()
        bias = None if conv.bias is None else conv.bias.detach().to(torch.float32, copy=True)
        if not 0 < input_peak <= torch.finfo(torch.float32).max:
            raise ValueError(f"input_peak must be positive and finite, got {input_peak}")
        if not weight.isfinite().all():
            raise ValueError("the weight holds NaN or infinity, so it has no scale")

        self.in_channels, self.out_channels = conv.in_channels, conv.out_channels
        self.kernel_size, self.stride, self.dilation = conv.kernel_size, conv.stride, conv.dilation
        self.padding, self.padding_mode, self.groups = conv.padding, conv.padding_mode, conv.groups
        if isinstance(conv.padding, str):
            before, after = named_padding(
                conv.padding, conv.kernel_size, conv.stride, conv.dilation
            )
        else:
            before = after = conv.padding
        self._border = tuple(
            n for ends in zip(before[::-1], after[::-1], strict=True) for n in ends
        )
        self._float_dtype, self._channels_last = weight.dtype, is_channels_last(weight, weight)

        scale = encoding.scale_for(weight.flatten(1).abs().amax(1))
        if weight_scale is not None:
            scale.copy_(weight_scale)
        peak = torch.tensor(input_peak, dtype=torch.float32, device=weight.device)
        codes = encoding.encode(weight, per_filter(scale, weight))
        self.register_buffer("codes", pack(codes, conv.groups))
        self.register_buffer("weight_scale", scale)
        self.register_buffer("input_scale", encoding.scale_for(peak))
        self.register_buffer("bias", bias)
        for name in _OPTIONAL:
            self.register_buffer(name, None)
        self.register_buffer("format_version", torch.tensor(FORMAT_VERSION, device=weight.device))
        self.register_buffer("sum_range", None, persistent=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in _OPTIONAL:
            self._buffers.setdefault(name, None)
        if "sum_range" not in self._buffers:
            self.register_buffer("sum_range", None, persistent=False)

    def spread_codes(self, low: float, high: float) -> None:
        """Spread all the codes over `low` to `high`, with one of them for zero.

        The kernels pad with code 0, so a layer that pads with zeros stays as it is.
        """
        if self.padding_mode == "zeros" and any(self._border):
            return
        low, high, codes = min(low, 0), max(high, 0), torch.iinfo(self.codes.dtype)
        steps = codes.max - codes.min
        scale, below = min(
            (max(-low / max(below, 1), high / max(steps - below, 1)), below)
            for below in range(low < 0, steps + 1 - (high > 0))
        )
        self.format_version.fill_(_WITH_OFFSET)
        self.input_scale.fill_(max(scale, torch.finfo(torch.float32).tiny))
        self.input_offset = self.input_scale * -(codes.min + below)
        self.offset_bias = self.codes.flatten(1).sum(1) * self.weight_scale * self.input_offset

    def keep_range(self, reach: Tensor) -> None:
        """Vouch that the input's codes span it, and for each channel's `reach` from its bias.

        `fuse` may then let other steps read those codes, and store the sums as codes too.
        """
        sums = reach / (self.input_scale * self.weight_scale)
        self.sum_range = sums.nan_to_num(0, 0, 0).max().clamp(min=1)
        self._ranged_at = self._input_grid()

    def drop_stale_range(self) -> None:
        """A loader that writes straight to the buffers leaves the range of another calibration."""
        if not self.input_scale.is_meta and self._input_grid() != self._ranged_at:
            self.sum_range = None

    def _input_grid(self) -> str:
        """The input's scale and any offset, as text."""
        both = self.input_scale, self.input_offset
        return " ".join(float(one).hex() for one in both if one is not None)

    @property
    def weight(self) -> Tensor:
        """The values that the codes stand for, made anew on each access. A write raises."""
        with torch.inference_mode(False):  # inference tensors have no version counter
            codes = unpack(self.codes, self.in_channels, self.groups)
            values = STORED_AS[codes.dtype].decode(codes) * per_filter(self.weight_scale, codes)
            return read_only(self._float_like(values.shape).copy_(values))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(FROZEN)
        super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError(f"expected a tensor as input, got {type(input).__name__}")
        if is_exporting_to_onnx():
            raise UnsupportedError(
                "int8 and fp8 layers cannot be exported to ONNX: export the floating-point model "
                "and quantize it with the ONNX runtime's tools, or use torch.export"
            )
        rank = len(self.kernel_size)
        if input.dim() == rank + 1:
            return self.forward(input.unsqueeze(0)).squeeze(0)
        if input.dim() != rank + 2:
            raise RuntimeError(
                f"expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input, but got "
                f"{list(input.shape)}"
            )
        if torch._C._is_any_autocast_enabled():
            (input,) = autocast(input)
        if self.input_limits is not None:
            input = input.clamp(self.input_limits[0], self.input_limits[1])
        before, after = self._border[-2::-2], self._border[::-2]
        if self.padding_mode != "zeros":
            input = padded(input, self._border, self.padding_mode)
            before = after = (0,) * rank
        bias = total(self.bias, self.offset_bias)
        tensors: list[Any] = [self.input_scale, self.weight_scale, bias]
        may_fuse = torch.compiler.is_compiling() and not (torch.is_grad_enabled() or is_exporting())
        if may_fuse and self.sum_range is not None:
            operator = RANGED
            tensors += self.input_offset, self.sum_range, self._ranged_at
        elif self.input_offset is not None:
            operator, tensors = offset_convolution, [*tensors, self.input_offset]
        else:
            operator = narrow_convolution
        return operator(
            input,
            self.codes,
            *tensors,
            self.stride,
            before,
            self.dilation,
            tuple(b - a for a, b in zip(before, after, strict=True)),
            self.groups,
            self.in_channels,
            self._channels_last,
            with_pins(""),  # with no backward pass, the device can be left to the time of the call
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding!r}, groups={self.groups}, "
            f"dtype={STORED_AS[self.codes.dtype].dtype}"
        )

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size

    def _float_like(self, shape: tuple[int, ...]) -> Tensor:
        """An empty tensor of the dtype and memory format that a float layer's weight would have."""
        like = torch.empty(0, dtype=self._float_dtype, device="meta")
        return empty_result(like, shape, self._channels_last, self.codes.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the buffers but never cast them. A cast's dtype and memory format are recorded."""
        probe = fn(self._float_like(tuple(min(n, 2) for n in self._shape)))
        self._float_dtype, self._channels_last = probe.dtype, is_channels_last(probe, probe)

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved.contiguous() if moved.dtype is tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Also save the weight's shape, since different layers can pack to `codes` of one shape."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (metadata := getattr(destination, "_metadata", {}).get(prefix[:-1])) is not None:
            metadata |= {"weight_shape": list(self._shape), "groups": self.groups}
            if type(self.sum_range) is Tensor and not self.sum_range.is_meta:
                metadata["sum_range"] = self._ranged_at, self.sum_range.item()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Refuse other dtypes: PyTorch would cast another format's codes into wrong numbers."""
        metadata, *_, errors = args
        given: list[str] = []
        version = state_dict.get(f"{prefix}format_version")
        found = None if version is None or version.is_meta else version.item()
        has_offset = f"{prefix}input_offset" in state_dict
        if found in (FORMAT_VERSION, _WITH_OFFSET) and has_offset != (found == _WITH_OFFSET):
            errors.append(
                f"{prefix}format_version is {found}, but input_offset is "
                f"{'there' if has_offset else 'missing'}. Load the checkpoint into a model that "
                f"was calibrated with asymmetric={not has_offset}."
            )
            return
        if found not in (None, FORMAT_VERSION, _WITH_OFFSET):
            given.append(f"{prefix}format_version is {found}, not 1 or 2")
        for name, ours in self.named_buffers(recurse=False):
            if (theirs := state_dict.get(prefix + name, ours)).dtype is not ours.dtype:
                given.append(f"{prefix}{name} is {theirs.dtype}, not {ours.dtype}")
        if given:
            errors.append(
                f"{'; '.join(given)}. The checkpoint must be of a model that this version of "
                f"cutlass_conv calibrated with dtype={STORED_AS[self.codes.dtype].dtype}."
            )
        elif found := self._other_shape(state_dict.get(f"{prefix}codes"), metadata, prefix):
            errors.append(
                f"size mismatch for {prefix}codes: the checkpoint is of {found}, and this layer "
                f"has a weight of {list(self._shape)} with groups={self.groups}."
            )
        else:
            if f"{prefix}codes" in state_dict:
                self._make_room(lambda name: prefix + name in state_dict)
            super()._load_from_state_dict(state_dict, prefix, *args)
            if f"{prefix}codes" in state_dict:
                self._ranged_at, peak = metadata.get("sum_range", (None, None))
                self.sum_range = peak and self.weight_scale.new_tensor(peak)
                self.drop_stale_range()

    def _make_room(self, is_given: Callable[[str], bool]) -> None:
        """For the optional buffers that a checkpoint has. The two of an offset go together."""
        has_offset = is_given("input_offset") or is_given("offset_bias")
        wanted = is_given("input_limits"), has_offset, has_offset
        for name, shape, has in zip(_OPTIONAL, ([2], [], [self.out_channels]), wanted, strict=True):
            if has != (getattr(self, name) is not None):
                setattr(self, name, self.input_scale.new_zeros(shape) if has else None)

    def _other_shape(self, codes: Tensor | None, metadata: dict, prefix: str) -> str | None:
        """A description of the checkpoint's layer if it differs from this one, else None.

        safetensors keeps no metadata. All that shows then is where the codes are not zero.
        """
        if codes is None:
            return None
        if "weight_shape" in metadata:
            shape, groups = metadata["weight_shape"], metadata["groups"]
            is_same = (tuple(shape), groups) == (self._shape, self.groups)
            return None if is_same else f"a weight of {shape} with groups={groups}"
        if codes.is_meta or codes.shape != self.codes.shape:
            return None  # PyTorch names the two shapes
        weight = unpack(codes, self.in_channels, self.groups)
        if not torch.equal(codes, pack(weight, self.groups)):
            return "a layer with more input channels, or other groups"
        if weight.any() and not weight[:, -1].any():
            warnings.warn(
                f"{prefix}codes has only zeros for its last input channel. Unless that was pruned, "
                "the checkpoint is of a layer with fewer input channels.",
                stacklevel=2,
            )
        return None


class NarrowConv1d(NarrowConv):
    """`NarrowConv2d` for a `Conv1d`."""

    source = nn.Conv1d


class NarrowConv2d(NarrowConv):
    """`conv` frozen in int8 or fp8, for inputs that stay within `input_peak` of zero.

    `weight` takes the place of `conv`'s own, and `weight_scale` that of the scales which would give
    each filter's largest value the largest code.

    >>> layer = NarrowConv2d(nn.Conv2d(8, 16, 3), input_peak=4.0, dtype=torch.int8)
    >>> layer(torch.randn(1, 8, 5, 5)).shape
    torch.Size([1, 16, 3, 3])
    """

    source = nn.Conv2d


class NarrowConv3d(NarrowConv):
    """`NarrowConv2d` for a `Conv3d`."""

    source = nn.Conv3d


class FloatConv1d(ConvertedLayer, nn.Conv1d):
    """`FloatConv2d` in one dimension."""


class FloatConv2d(ConvertedLayer, nn.Conv2d):
    """A layer that `calibrate` left in floating point, on the ordinary kernels."""


class FloatConv3d(ConvertedLayer, nn.Conv3d):
    """`FloatConv2d` in three dimensions."""


# By PyTorch's class.
NARROW_LAYERS = {one.source: one for one in (NarrowConv1d, NarrowConv2d, NarrowConv3d)}
FLOAT_LAYERS = {nn.Conv1d: FloatConv1d, nn.Conv2d: FloatConv2d, nn.Conv3d: FloatConv3d}
