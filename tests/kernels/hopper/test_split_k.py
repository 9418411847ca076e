"""A cluster's blocks split the sum of one tile."""

from dataclasses import replace

import pytest
import torch

import cutlass_conv as cc
from cutlass_conv.kernels.common.cases import NCHW, Fusion
from cutlass_conv.problem import DType, Pass
from cutlass_conv.tools.check.exactness import Case
from tests.kernels.hopper.support import KERNELS, by_name, hopper, run_by
from tests.support import pinned

SPLITTING = [spec for spec in KERNELS if spec.may_split and spec.dtype is not DType.BF16]
# Partitions start in the middle of a tap, of a row of the filter, and at a ragged chunk.
DEEP = Case((2, 200, 7, 11), (200, 200, 3, 2), padding=(1, 1))


@pytest.mark.parametrize("splits", [2, 3, 6])
@pytest.mark.parametrize(
    "spec", [one for one in SPLITTING if one.kind is not Pass.WGRAD], ids=by_name
)
def test_is_exact(spec, splits):
    with hopper(None, shuffle=splits) as device:
        step = run_by(replace(DEEP, dtype=spec.dtype), spec, f"splits={splits}", device)
    assert step.cluster == (splits, 1, 1)
    assert step.work.serial_clocks > 0


@pytest.mark.parametrize(
    "case",
    [
        replace(DEEP, fusion=Fusion("relu", True)),
        replace(DEEP, layouts=NCHW),
        Case((1, 1000, 7, 8), (24, 1000, 1, 1), layouts=NCHW),
    ],
)
def test_the_largest_cluster_with_a_residual_or_in_nchw(case):
    spec = next(one for one in SPLITTING if (one.kind, *one.tile[:2]) == (Pass.FPROP, 128, 64))
    with hopper(None, shuffle=1) as device:
        run_by(case, spec, "splits=8", device)


@pytest.mark.parametrize("layouts", [("nhwc",) * 3, NCHW], ids=["nhwc", "nchw"])
@pytest.mark.parametrize(("images", "splits"), [(1, 1), (3, 2), (9, 6), (24, 8)])
@pytest.mark.parametrize("spec", [one for one in SPLITTING if one.kind is Pass.WGRAD], ids=by_name)
def test_wgrad_stores_the_filter_in_one_launch(spec, images, splits, layouts):
    case = Case((images, 72, 8, 11), (136, 72, 1, 2), layouts=layouts)
    with hopper(None, shuffle=splits) as device, cc.trace() as ran:
        step = run_by(case, spec, f"splits={splits}", device)
    assert step.cluster == (splits, 1, 1)
    assert ran.launches[-1].kernel == spec.name


def test_real_values_repeat_bit_for_bit():
    x, w = torch.randn(1, 7, 7, 512).half(), torch.randn(64, 3, 3, 512).half()
    results = []
    for shuffle in (None, 1, 2):
        with (
            hopper(None, shuffle) as device,
            pinned("wgmma_fprop_f16_128x64x64_pingpong"),
            cc.trace() as ran,
        ):
            results.append(
                cc.conv2d(*(t.to(device).permute(0, 3, 1, 2) for t in (x, w)), padding=1)
            )
        assert ran.launches[0].grid[0] > 2
    assert all(torch.equal(results[0], other) for other in results[1:])
