"""The bytes of a ResNet-50 training step at batch 128 in fp16, counted by `explain`."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

import cutlass_conv as cc
from cutlass_conv.nn.fusion import backend
from cutlass_conv.tools import zoo
from cutlass_conv.tools.inspecting.explanation import Explanation


def rows() -> Iterator[tuple[str, ...]]:
    """The whole step's GB, and the passes outside convolutions, for eager and then for ours."""
    model = cc.convert(zoo.named_model("resnet50").train().to("meta").half(), channels_last=True)
    x = torch.empty(128, 224, 224, 3, dtype=torch.half, device="meta").movedim(-1, 1)
    outputs, sums = _sizes(model, x)
    # A residual add takes three passes in each direction in eager mode. Fused, it is one operand.
    for label, form, added in (
        ("eager", model, 6 * sums),
        ('`backend="cutlass_conv"`', torch.compile(model, backend=backend), sums),
    ):
        plan = cc.explain(form, x, arch="sm_90")  # type: ignore[arg-type]
        inside, outside = _bytes(plan, is_eager=form is model)
        gigabytes = (f"{size / 1e9:.1f}" for size in (inside + outside, outside))
        yield label, *gigabytes, f"{(outside - added) / outputs:.2f}"


def _bytes(plan: Explanation, is_eager: bool) -> tuple[int, int]:
    """Eager is not charged for our launches beside a convolution, which cuDNN may not need."""
    kept = [
        one for one in plan.traffic if not (is_eager and one.is_ours and not one.is_convolution)
    ]
    inside = sum(one.bytes for one in kept if one.is_convolution)
    return inside, sum(one.bytes for one in kept) - inside


def _sizes(model: nn.Module, x: torch.Tensor) -> tuple[int, int]:
    """The bytes of all the convolutions' outputs, and of the residual blocks'."""
    sizes = {True: 0, False: 0}

    def note(module: nn.Module, _: tuple, output: torch.Tensor) -> None:
        sizes[isinstance(module, nn.Conv2d)] += output.nbytes

    parts = (one for one in model.modules() if isinstance(one, nn.Conv2d) or hasattr(one, "conv3"))
    hooks = [one.register_forward_hook(note) for one in parts]
    model(x)
    for hook in hooks:
        hook.remove()
    return sizes[True], sizes[False]
