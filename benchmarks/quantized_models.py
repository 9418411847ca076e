"""Pretrained ResNets in int8 and fp8, fused, beside fused fp16."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

import cutlass_conv as cc
from cutlass_conv import quant
from cutlass_conv.tools import zoo

_TYPES = {"fp16": None, "int8": torch.int8, "fp8": torch.float8_e4m3fn}


def _row(depth: int, name: str, dtype: torch.dtype | None, **options: Any) -> tuple:
    """`options` are for `calibrate`."""
    photo, batch = zoo.photo(), torch.empty(128, 3, 224, 224, dtype=torch.half)
    model, why_random = zoo.pretrained_resnet(depth)
    if why_random:
        raise SystemExit(f"The report needs pretrained weights: {why_random}.")
    if dtype is not None:
        mirrored = [photo.flip(3), photo.flip(2)]
        model = quant.calibrate(model, mirrored, dtype, **options)
    fused = cc.fuse(model.eval().half(), photo.half())
    plan = cc.explain(fused, batch, arch="sm_90")
    with cc.simulate("sm_90"), cc.strict():
        share, top = fused(photo.half())[0].float().softmax(0).max(0)
    counts = len(plan.launches), f"{plan.bytes / 1e9:.2f}", f"{plan.seconds * 1e6:,.0f}"
    return f"ResNet-{depth}", name, *counts, f"{zoo.labels()[top]}, {share:.0%}"


def rows() -> Iterator[tuple[object, ...]]:
    for depth in (18, 50):
        for name, dtype in _TYPES.items():
            yield _row(depth, name, dtype)
        name = "int8, `asymmetric` and `correct_bias`"
        yield _row(depth, name, torch.int8, asymmetric=True, correct_bias=True)
