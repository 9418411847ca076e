"""Finding the kernels that a model needs, at any batch and image size, and bundling them."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.errors import UnsupportedError
from cutlass_conv.generator.arch import Arch, get_arch
from cutlass_conv.generator.build import Build
from cutlass_conv.generator.spec import KernelSpec
from cutlass_conv.kernels.common.functor import EpilogueSpec
from cutlass_conv.kernels.registry import RANKS, substitutes
from cutlass_conv.nn.conversion import convert
from cutlass_conv.nn.fusion import fuse
from cutlass_conv.nn.model_call import Keywords
from cutlass_conv.ops.call_records import call_of
from cutlass_conv.problem import DType, Pass
from cutlass_conv.tools import zoo
from cutlass_conv.tools.building import generation
from cutlass_conv.tools.check.exactness import TORCH_TYPES, fp32_as
from cutlass_conv.tools.inspecting.explanation import explain

# Latency, a typical batch, and throughput. Between them they call for most of the best tiles.
DEFAULT_BATCHES = (1, 16, 128)
_DEFAULT_SIZE = 224
# One pass of one call: the record of `ops/call_records.py`, and the name of the "pass".
RecordedPass = Mapping[str, Any]


def write_bundle(
    folder: str | os.PathLike[str],
    *calls: tuple[Any, ...],
    archs: Iterable[str] = ("sm_80", "sm_90"),
    simulator: bool = True,
    jobs: int | None = None,
    kwargs: Keywords = None,
    method: str | None = None,
) -> list[Build]:
    """Write a bundle for calls that are each `(model, *inputs)`. Needs no GPU, and runs nothing.

    It gets the best kernels for these inputs, and general ones for any other batch and image size.
    With gradients on, those of the backward pass are included. Meta tensors will do. `kwargs` and
    `method` are those of `explain`, and apply to every call.

    >>> with torch.no_grad():  # doctest: +SKIP
    ...     write_bundle("kernels", (model, x[:1]), (model, x), archs=["sm_90"])
    """
    if not calls or not all(isinstance(call, tuple) and call for call in calls):
        raise TypeError("write_bundle takes tuples, as in write_bundle(folder, (model, x))")
    chosen = [get_arch(name) for name in ([archs] if isinstance(archs, str) else archs)]
    if not chosen:
        raise ValueError("write_bundle needs an architecture, as in archs=['sm_90']")
    generation.check_can_bundle(Path(folder), chosen)
    problems = {
        arch: [
            problem
            for model, *inputs in calls
            for problem in problems_of(model, inputs, arch, kwargs=kwargs, method=method)
        ]
        for arch in chosen
    }
    return bundle_problems(problems, Path(folder), simulator, jobs)


def bundle_problems(
    problems: Mapping[Arch, Sequence[RecordedPass]], folder: Path, simulator: bool, jobs: int | None
) -> list[Build]:
    wanted = {arch: kernels_for(some, arch) for arch, some in problems.items()}
    stored = {arch.name: _distinct(some) for arch, some in problems.items()}
    return generation.bundle_all(wanted, folder, simulator, jobs, stored)


def problems_of(
    model: nn.Module,
    inputs: Sequence[Any],
    arch: Arch,
    passes: Collection[Pass] = tuple(Pass),
    **how: Any,
) -> list[RecordedPass]:
    """The forward pass is always included. `passes` chooses among the gradients."""
    explanation = explain(model, *inputs, arch=arch.name, **how)
    names = {kind.value for kind in passes} | ({"bias"} if Pass.WGRAD in passes else set())
    kept = (one for one in explanation.passes if not one.site.backward or one.name in names)
    if found := [{**one.call, "pass": one.name} for one in kept if one.call and one.steps]:
        return [*found]
    reasons = dict.fromkeys(str(one.fallback) for one in explanation.fallbacks)
    why = "; ".join(reasons) or "it calls no convolution"
    raise UnsupportedError(f"the model needs no kernel on {arch.name}: {why}")


def kernels_for(problems: Iterable[RecordedPass], arch: Arch) -> list[KernelSpec]:
    """The best kernels for each problem, and then those that can take over at any other size."""
    best, general = list[KernelSpec](), list[KernelSpec]()
    for problem in _distinct(problems):
        operator, call = call_of(problem)
        with fp32_as(DType.TF32 if problem["tf32"] else DType.F32):
            plan = operator.plan(DeviceInfo.typical(arch), *call)
        stages = () if isinstance(plan, str) else plan.stages
        own = [step.kernel for one in stages if one.name == problem["pass"] for step in one.steps]
        best += own
        for spec in own:
            # Whether a 3D layer is really 2D can depend on its input, such as on the frames.
            is_3d = isinstance(spec, EpilogueSpec) and call.input.dim() == 5
            for one in [replace(spec, rank=rank) for rank in RANKS] if is_3d else [spec]:  # type: ignore[call-arg]
                general += substitutes(one, arch)
    return list(dict.fromkeys([*best, *general]))


def _distinct(problems: Iterable[RecordedPass]) -> list[RecordedPass]:
    return [json.loads(text) for text in dict.fromkeys(map(json.dumps, problems))]


@dataclass(frozen=True)
class Usage:
    """How the models that the command line names will be called."""

    dtypes: Sequence[DType]
    passes: Sequence[Pass] = tuple(Pass)
    batches: Sequence[int] = DEFAULT_BATCHES
    sizes: Sequence[int] = ()  # by default the model's own
    channels_last: bool = True
    fused: bool = False


def problems_of_named(
    names: Sequence[str], archs: Sequence[Arch], usage: Usage
) -> dict[Arch, list[RecordedPass]]:
    found: dict[Arch, list[RecordedPass]] = {arch: [] for arch in archs}
    for name, dtype in product(names, usage.dtypes):
        with fp32_as(dtype):
            for model, x, has_backward in _calls(name, TORCH_TYPES[dtype], usage):
                with torch.set_grad_enabled(has_backward):
                    for arch in archs:
                        found[arch] += _problems_of_named(name, model, x, arch, usage)
    return found


def _problems_of_named(
    name: str, model: nn.Module, x: Tensor, arch: Arch, usage: Usage
) -> list[RecordedPass]:
    try:
        return problems_of(model, [x], arch, usage.passes)
    except (RuntimeError, AssertionError) as error:
        if type(error) not in (RuntimeError, AssertionError):
            raise
        raise ValueError(f"{name} cannot take an input of {list(x.shape)}: {error}") from error


def _calls(name: str, dtype: torch.dtype, usage: Usage) -> Iterator[tuple[nn.Module, Tensor, bool]]:
    """A model, its input, and whether it goes backward."""
    # Fusing folds batch norms into weights, which takes their values.
    model = _named_model(name, "cpu" if usage.fused else "meta").eval()
    channels, *own_size = getattr(model, "pretrained_cfg", {}).get(
        "input_size", (3, _DEFAULT_SIZE, _DEFAULT_SIZE)
    )
    sizes = [(size, size) for size in usage.sizes] or [tuple(own_size)]
    forms = list[tuple[nn.Module, bool]]()
    if usage.fused:
        forms.append((fuse(model, torch.zeros(1, channels, *sizes[0])), False))
    has_backward = any(kind is not Pass.FPROP for kind in usage.passes)
    forms.append((convert(model, channels_last=usage.channels_last), has_backward))
    for (form, goes_back), batch, size in product(forms, usage.batches, sizes):
        x = torch.empty(batch, channels, *size, dtype=dtype, device="meta")
        yield form.to(dtype), x, goes_back


def _named_model(name: str, device: str) -> nn.Module:
    """torchvision's model of that name, else timm's. "timm:" in front asks for timm's."""
    unknown = None
    if not name.startswith("timm:"):
        try:
            return zoo.named_model(name, device)
        except (ValueError, zoo.MissingExtraError) as error:
            unknown = error
    with suppress(ModuleNotFoundError):
        import timm

        # timm would read a name such as "hf-hub:..." from the network.
        if timm.is_model(plain := name.removeprefix("timm:")) and ":" not in plain:
            return timm.create_model(plain, pretrained=False).to(device)
        raise ValueError(
            f"timm has no model called {plain!r}" + (f", and {unknown}" if unknown else "")
        )
    raise ValueError(f"{unknown or f'{name} needs timm'}. For timm's models: pip install timm")
