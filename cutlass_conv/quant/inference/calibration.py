"""Making an int8 or fp8 copy of a model, and saying which layers stayed in floating point."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from cutlass_conv.compat import CALIBRATION_REASON
from cutlass_conv.kernels.int8_fp8.routes import why_no_int8_fp8_kernel
from cutlass_conv.ops.context import binding_for
from cutlass_conv.ops.layers import USER_OP, deepcopy_memo, only_convolves, rebase
from cutlass_conv.problem import Axis, Problem
from cutlass_conv.quant.inference.bias_correction import cancel_shift, input_means
from cutlass_conv.quant.inference.encoding import Encoding, encoding_of
from cutlass_conv.quant.inference.layers import FLOAT_LAYERS, NARROW_LAYERS, NarrowConv
from cutlass_conv.quant.inference.magnitudes import METHODS, Magnitudes
from cutlass_conv.quant.inference.observation import input_magnitudes, output_reaches
from cutlass_conv.quant.inference.trained import as_trained, earlier_steps, why_not_as_trained
from cutlass_conv.quant.modules import QuantLayer

# The attribute of a layer that was not quantized: a key of `_REASONS`, and the 8-bit dtype. The
# layer may be of any class, so pickles hold this name and these keys as they are.
_SKIPPED = "cutlass_conv_skipped"
_REASONS = {
    "excluded": "`include` left it out",
    "unsupported": "it had no 8-bit kernel when it was calibrated",
    "unreached": "no batch reached it",
    "zero_input": "its input was zero in every batch",
}
_PERCENTILE = 99.99
# These hooks recompute the weight, which a quantized layer has frozen.
_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    dtype: torch.dtype = torch.int8,
    *,
    include: Callable[[str, nn.Module], bool] | None = None,
    input_range: str = "max",
    percentile: float | None = None,
    asymmetric: bool = False,
    correct_bias: bool = False,
    quantize_skips: bool = True,
) -> nn.Module:
    """A frozen copy of `model`, in eval mode, whose convolutions run in int8 or fp8 e4m3.

    A batch is a tensor, a tuple or list that starts with the model's inputs, or a mapping of
    keyword arguments. `input_range` says which of the magnitudes that a layer meets in `batches`
    gets the largest code: the "max", a "percentile" of those that are not zero (by default 99.99),
    or with "mse" the one that gives the least squared error. Larger inputs saturate.

    `asymmetric` gives an int8 layer that pads no zeros a zero point, so that after a ReLU it has
    256 levels and not 128. `correct_bias` cancels what rounding the weights does to each channel's
    mean. `quantize_skips` lets `fuse` keep skip connections in 8 bits too, which saves bytes and
    adds a rounding to each.

    A layer that was trained at a precision keeps its input's and its weight's steps, where 8 bits
    hold them, and so does one whose input a `Quantizer` or an `output` stage has rounded. The other
    stages are dropped. `include(name, module)` chooses among the layers, and `calibration_report`
    says what was done.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
    >>> type(calibrate(model, [torch.randn(4, 3, 9, 9)])[0]).__name__
    'NarrowConv2d'
    """
    encoding = encoding_of(dtype)
    _check(model, encoding)
    if input_range not in METHODS:
        raise ValueError(f"input_range must be one of {METHODS}, got {input_range!r}")
    if asymmetric and dtype is not torch.int8:
        raise ValueError(f"asymmetric=True needs dtype=torch.int8, got {dtype}")
    if percentile is None:
        percentile = _PERCENTILE
    elif input_range != "percentile":
        raise ValueError(f'percentile= needs input_range="percentile", got {input_range!r}')
    if not 0 < percentile <= 100:
        raise ValueError(f"percentile must be above 0 and at most 100, got {percentile}")
    with torch.inference_mode(False), torch.no_grad():
        model = copy.deepcopy(model, deepcopy_memo(model)).eval()
        layers = {name: m for name, m in model.named_modules() if isinstance(m, _ConvNd)}
        chosen = {name: m for name, m in layers.items() if include is None or include(name, m)}
        with (
            output_reaches(chosen) as reaches,
            input_means(chosen if correct_bias else {}) as means,
            earlier_steps(model, chosen, encoding) as steps,
        ):
            seen = input_magnitudes(model, chosen, batches, input_range != "max")
        made: dict[nn.Module, Any] = {}
        for name, layer in layers.items():
            vars(layer).pop(_SKIPPED, None)
            if (
                code := _skip_code(layer, encoding, seen.get(name))
                if name in chosen
                else "excluded"
            ):
                vars(layer)[_SKIPPED] = code, dtype
                if type(layer) in FLOAT_LAYERS:
                    rebase(layer, FLOAT_LAYERS[type(layer)])
            else:
                reach = seen[name].range_by(input_range, percentile, encoding)
                step = max(steps[name], default=None)
                made[layer] = _quantized(name, layer, seen[name].peak, reach, step, encoding)
                if asymmetric and step is None and not isinstance(layer, QuantLayer):
                    low, high = max(seen[name].low, -reach), min(seen[name].high, reach)
                    made[layer].spread_codes(low, high)
                if name in means and not isinstance(layer, QuantLayer):
                    cancel_shift(made[layer], layer.weight, means[name])
                # A trained step may clip on purpose, and a reused layer's spans several tensors.
                is_fitted = not (isinstance(layer, QuantLayer) or seen[name].is_reused)
                is_fitted = is_fitted and name in reaches and bool(reaches[name].isfinite().all())
                if quantize_skips and is_fitted:
                    made[layer].keep_range(reaches[name])
    for parent in list(model.modules()):
        # `named_children` would list a layer that is used twice only once.
        parent._modules.update({k: made[m] for k, m in parent._modules.items() if m in made})
    model = made.get(model, model).eval().requires_grad_(False)
    if not (report := calibration_report(model)).quantized:
        warnings.warn(f"calibrate found nothing to quantize. {report}", stacklevel=2)
    return model


@dataclass(frozen=True)
class CalibrationReport:
    """A model's convolutions, by the names in `named_modules`."""

    quantized: tuple[str, ...]
    floating: dict[str, str]  # with the reason

    def __str__(self) -> str:
        count = len(self.quantized)
        text = f"Convolution layers in 8 bits: {count} of {count + len(self.floating)}."
        for name, reason in self.floating.items():
            text += f"\n  {name or '(model)'} stays in floating point: {reason}"
        return text


def calibration_report(model: nn.Module) -> CalibrationReport:
    """Which convolutions of `model` run in 8 bits, and why the others do not.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=8))
    >>> print(calibration_report(calibrate(model, [torch.randn(1, 3, 9, 9)])))
    Convolution layers in 8 bits: 1 of 2.
      1 stays in floating point: it is depthwise, so tensor cores would gain nothing
    """
    modules = dict(model.named_modules())
    return CalibrationReport(
        tuple(name for name, module in modules.items() if isinstance(module, NarrowConv)),
        {name: _why_skipped(m) for name, m in modules.items() if isinstance(m, _ConvNd)},
    )


def _why_skipped(layer: _ConvNd) -> str:
    if _SKIPPED not in vars(layer):
        return getattr(layer, CALIBRATION_REASON, "calibrate has not seen it")
    code, dtype = vars(layer)[_SKIPPED]
    return (code == "unsupported" and _obstacle(layer, encoding_of(dtype))) or _REASONS[code]


def _check(model: object, encoding: Encoding) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"expected a Python torch.nn.Module, got {type(model).__name__}")
    for device in {parameter.device for parameter in model.parameters()}:
        if device.type == "meta":
            raise ValueError("calibrate needs a model with real weights, not meta ones")
        if binding := binding_for(torch.empty(0, device=device)):
            encoding.check_arch(binding.device.info.arch)


def _obstacle(layer: _ConvNd, encoding: Encoding) -> str | None:
    if not isinstance(layer, tuple(NARROW_LAYERS)):
        return "only Conv1d, Conv2d and Conv3d have 8-bit kernels"
    if not only_convolves(layer):
        return "it has a forward of its own, which may do more than convolve"
    if USER_OP in vars(layer):
        return "it calls the op that convert gave it"
    if isinstance(layer, QuantLayer) and (reason := why_not_as_trained(layer)):
        return reason
    if layer.weight.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"its weight is {layer.weight.dtype}"
    if not layer.in_channels * layer.out_channels:
        return "its weight has no elements"
    # This checks the smallest input. Limits that depend on the size are checked on each call.
    sides = (1, *layer.kernel_size) if isinstance(layer, nn.Conv1d) else layer.kernel_size
    axes = tuple(Axis(taps, 1, taps) for taps in sides)
    channels = layer.in_channels, layer.out_channels
    problem = Problem(1, *channels, axes, layer.groups, encoding.kernel_type)
    if problem.is_depthwise:
        return "it is depthwise, so tensor cores would gain nothing"
    return why_no_int8_fp8_kernel(problem)


def _skip_code(layer: _ConvNd, encoding: Encoding, seen: Magnitudes | None) -> str | None:
    if _obstacle(layer, encoding):
        return "unsupported"
    if seen is None:
        return "unreached"
    return None if seen.peak else "zero_input"


def _quantized(
    name: str, layer: Any, peak: float, reach: float, step: float | None, encoding: Encoding
) -> NarrowConv:
    """The new layer keeps the old one's forward hooks, and what the model stored on it."""
    try:
        made = as_trained(layer, peak, reach, step, encoding)
    except ValueError as error:
        raise ValueError(f"cannot quantize layer {name!r}: {error}") from None
    for key, hook in list(layer._forward_pre_hooks.items()):
        if isinstance(hook, _WEIGHT_HOOKS):
            del layer._forward_pre_hooks[key]
    for key, value in vars(layer).items():
        if key.startswith("_forward_") or not (key.startswith("_") or hasattr(made, key)):
            vars(made)[key] = value
    return made
