"""What the suites of whole models share: sound random weights, images, and judging an output."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import product
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cutlass_conv.nn.conversion import convert
from cutlass_conv.ops.functional import convolution_backward
from cutlass_conv.problem import DType
from cutlass_conv.tools.bench.contest import FORMATS, Case, Contest, cudnn_settings, normal
from cutlass_conv.tools.bench.layers import LayerCase, LayerContest
from cutlass_conv.tools.bench.networks import Network
from cutlass_conv.tools.bench.results import OURS, Label
from cutlass_conv.tools.bench.selection import DTYPES, Selection
from cutlass_conv.tools.bench.timing import Call

COMPILE = "compile"
# The error of an output is held to three times eager PyTorch's, kept within these.
_LIMITS = {
    DType.F16: (5e-3, 0.1),
    DType.BF16: (4e-2, 0.5),
    DType.TF32: (5e-3, 0.1),
    DType.F32: (1e-4, 0.1),
}


def labelled(selection: Selection, suite: str) -> Iterator[tuple[Label, Network]]:
    for batch, layout, network in product(selection.batches, selection.layouts, selection.networks):
        if network.build is not None:
            name = network.name
            yield Label(suite, name, name, suite, batch, layout, selection.dtype), network


def baselines(selection: Selection, suite: str) -> tuple[str, ...]:
    return ("cudnn", COMPILE) if suite in selection.compiled else ("cudnn",)


@dataclass(frozen=True)
class ModelCase(Case):
    network: Network

    def obstacle(self) -> str | None:
        if (package := self.network.needs) and find_spec(package) is None:
            return f"whole models need {package}: pip install {package}"
        return None

    def fake_run_pass(self, step: str) -> None:
        for layer in self.network.layers:
            LayerCase(replace(self.label, step=step), (), layer).fake_run()

    def fake_run_backward(self) -> None:
        """Fake-run all gradients in one call, which may choose other kernels than each alone."""
        for layer in self.network.layers:
            c = LayerContest(replace(self.label, step="fprop"), layer, torch.device("meta"))
            sides = c.stride, c.padding, c.dilation
            for mask in ((True, True, True), (False, True, True)):
                convolution_backward(c.y, c.x, c.w, None, *sides, False, [0], layer.groups, mask)


class ModelContest(Contest):
    """`model` is in fp32. Its own activations flush the cache, as they do in use."""

    is_rotated = False

    def __init__(self, label: Label, network: Network, device: torch.device) -> None:
        self.label, self.dtype = label, DTYPES[label.dtype]
        # Dynamo stops compiling a class of model after a few shapes, unless it is reset.
        torch.compiler.reset()
        self.model = sound_model(network, device).to(memory_format=FORMATS[label.layout])
        self.images = images(network, label.batch, device, seed=1).contiguous(
            memory_format=FORMATS[label.layout]
        )

    def entrant(self, contestant: str) -> nn.Module:
        """A copy of the model: converted, compiled or as it is."""
        model = copy.deepcopy(self.model)
        if contestant == OURS:
            return convert(model, channels_last=self.label.layout == "nhwc")
        if contestant == COMPILE:
            return cast(nn.Module, torch.compile(model, fullgraph=True, dynamic=False))
        return model

    def reference(self) -> Tensor:
        model = copy.deepcopy(self.model).double().to(memory_format=torch.contiguous_format)
        return inference(model)(self.operands[0].double().contiguous())

    def error(self, found: Tensor, exact: Tensor) -> float:
        """The largest relative error of any image's output, by its norm."""
        errors = (found - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1)
        return errors.nan_to_num(nan=math.inf, posinf=math.inf).max().item()

    def limit(self, is_ours: bool, errors: Mapping[str, float]) -> float:
        least, most = _LIMITS[self.dtype]
        return min(max(3 * errors.get("cudnn", most), least), most) if is_ours else most


def output_of(model: nn.Module, x: Tensor) -> Tensor:
    output = model(x)
    return output["out"] if isinstance(output, Mapping) else output


def inference(model: nn.Module) -> Call:
    return torch.no_grad()(lambda x: output_of(model, x))


def images(network: Network, batch: int, device: torch.device, seed: int) -> Tensor:
    """Noise on coarse patches, so that images still differ after pooling."""
    first = network.layers[0]
    patches = F.interpolate(normal(batch, first.c, 3, 3, seed=seed, device=device), first.input[1:])
    return patches + normal(*patches.shape, seed=seed + 1, device=device)


def sound_model(network: Network, device: torch.device) -> nn.Module:
    """In eval mode, with weights through which rounding errors do not grow, nor signals die.

    As initialised, MobileNetV2 is all zeros in fp16, which would hide wrong results and run fast.
    """
    assert network.build is not None
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = network.build().eval()
        norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
        for norm in norms:
            norm.weight.uniform_(0.5, 1)
            norm.bias.uniform_(0, 1)
        for name, parameter in model.named_parameters():
            if name.endswith("layer_scale"):  # ConvNeXt's blocks start at 1e-6
                parameter.fill_(0.5)
    model.to(device)
    hooks = [norm.register_forward_pre_hook(_take_statistics) for norm in norms]
    if norms:
        with cudnn_settings(enabled=False):  # it would first try every algorithm
            inference(model)(images(network, 4, device, seed=3))
    for hook in hooks:
        hook.remove()
    return model


def _take_statistics(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    (x,) = inputs
    # After global pooling, a few images are too few for statistics, and one is an error.
    norm.is_pooled = x.shape[2] == 1  # type: ignore[assignment]
    if not norm.is_pooled:
        norm.running_var, norm.running_mean = torch.var_mean(x, (0, 2, 3))
