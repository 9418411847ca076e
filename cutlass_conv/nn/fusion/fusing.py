"""`fuse`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import _disable_current_modes

from cutlass_conv.errors import FallbackWarning
from cutlass_conv.nn.classes import is_converted
from cutlass_conv.nn.conversion import convert, layer_label
from cutlass_conv.nn.fusion import checking
from cutlass_conv.nn.fusion.copying import has_hooks, inference_copy
from cutlass_conv.nn.fusion.model import FusedModule, FusionState, fused_class
from cutlass_conv.nn.fusion.replay import CudaGraphCache
from cutlass_conv.nn.fusion.report import FusionReport, Reason
from cutlass_conv.nn.fusion.reporting import Reporter
from cutlass_conv.nn.fusion.running import Scalars
from cutlass_conv.nn.fusion.weight_uses import WeightUses, freeze_layers
from cutlass_conv.nn.model_call import Keywords, ModelCall
from cutlass_conv.ops.context import on_pytorch


def fuse(
    model: nn.Module,
    *example_inputs: Any,
    cuda_graph: bool = False,
    kwargs: Keywords = None,
    method: str | None = None,
) -> Any:
    """A copy of `model` for inference, whose convolutions take over the work between them.

    It computes what the model does in eval mode, for any batch and image size, and has the model's
    attributes. `.report` says what was left unfused, and why. The result is checked against the
    model's on the example, whose keyword inputs are `kwargs`. `method` names the method to fuse in
    place of `forward`. With `cuda_graph`, calls on a GPU are replayed.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    >>> fuse(model, torch.randn(1, 3, 9, 9)).report
    Convolutions: 1. Fused into them: 1 batch norm, 1 relu.
    """
    call = _checked(ModelCall.checked("fuse", model, example_inputs, kwargs, method))
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad(), on_pytorch():
        original = _with_a_plain_class(inference_copy(call.model), call.method)
        with WeightUses(original) as uses:
            expected = checking.run(call, partial(_invoke, original, call.method))
        del original

        def prepared() -> FusedModule:
            copy = _with_a_plain_class(convert(inference_copy(call.model)), call.method)
            freeze_layers(copy, uses.movable)
            copy.__class__ = fused_class(type(copy), call.method)
            return copy  # type: ignore[return-value]

        state = _captured(call, prepared, expected, uses, cuda_graph)
        fused = prepared()
    if cuda_graph:
        _check_can_replay(fused, state.report)
        state.graph_cache = CudaGraphCache()
    vars(fused)["_fusion"] = state
    return fused


class Holder(nn.Module):
    """Stands for a model from whose class no other can be derived, such as a scripted one."""

    is_holder = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.model, name)


def _with_a_plain_class(model: nn.Module, method: str) -> nn.Module:
    is_special = isinstance(model, (torch.jit.ScriptModule, fx.GraphModule))
    is_special = is_special or is_converted(model) or parametrize.is_parametrized(model)
    is_plain = inspect.isfunction(
        inspect.getattr_static(model, method, None)
    ) and method not in vars(model)
    return Holder(model).eval() if method == "forward" and (is_special or not is_plain) else model


def _invoke(model: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    return (model if method == "forward" else getattr(model, method))(*args, **kwargs)


def _checked(call: ModelCall) -> ModelCall:
    if not (call.args or call.kwargs):
        raise TypeError(
            "fuse() needs example inputs, as in fuse(model, torch.randn(1, 3, 224, 224))"
        )
    if any(isinstance(module, FusedModule) for module in call.model.modules()):
        raise ValueError("the model, or a part of it, is fused already: fuse the original")
    for name, module in call.model.named_modules():
        if module.training and isinstance(module, (_BatchNorm, _DropoutNd)):
            warnings.warn(
                f"{layer_label(name)} is in training mode, but the fused module computes what the "
                "model does in eval mode: call model.eval() first",
                stacklevel=3,
            )
            break
    return call


def _captured(
    call: ModelCall, prepared: Callable[[], Any], expected: Any, uses: WeightUses, is_replayed: bool
) -> FusionState:
    for scalars in Scalars:
        if not isinstance(
            outcome := _tried(call, prepared(), scalars, expected, uses, is_replayed), str
        ):
            return outcome
    warnings.warn(f"the model is converted but not fused, since {outcome}", FallbackWarning, 3)
    return FusionState(FusionReport((), (), {"": Reason.UNCHECKED}))


def _tried(
    call: ModelCall,
    trial: Any,
    scalars: Scalars,
    expected: Any,
    uses: WeightUses,
    is_replayed: bool,
) -> FusionState | str:
    """Capture the example on a copy, whose state the call may change, and check the result."""
    reporter, versions = Reporter(trial), checking.StateOf(trial)
    state = FusionState(FusionReport((), (), {}), scalars=scalars, observer=reporter)
    vars(trial)["_fusion"] = state
    try:
        found = checking.run(call, partial(_invoke, trial, call.method))
    except torch._dynamo.exc.TorchDynamoException as error:
        return "Dynamo could not capture it: " + str(error).partition("\n")[0]
    if objection := checking.objection(call, found, expected):
        return objection
    changing, report = versions.changed_tensors(), reporter.report(uses.unreached)
    folds = reporter.folds
    if is_replayed:
        reporter.reading_values.clear()  # a first call may fill a cache
        report.kept.update(checking.unrepeatable(call, trial, partial(_invoke, trial, call.method)))
        report.kept.update(dict.fromkeys(reporter.reading_values, Reason.VALUES))
    return FusionState(report, changing, folds, scalars, capture=state.capture)


def _check_can_replay(fused: nn.Module, report: FusionReport) -> None:
    hooked = {
        name: Reason.HOOKS for name, module in fused.named_modules() if has_hooks(module) and name
    }
    reasons = (report.kept | hooked).items()
    if python := [
        f"{layer_label(name)} ({why.value})" for name, why in reasons if not why.can_be_replayed
    ]:
        raise ValueError(
            f"a CUDA graph would skip the Python code of {', '.join(python)}: fuse with "
            "cuda_graph=False"
        )
