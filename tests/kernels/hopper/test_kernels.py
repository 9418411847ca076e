"""Every Hopper kernel, pinned, against float64."""

from dataclasses import replace

import pytest
import torch

import cutlass_conv as cc
from cutlass_conv.ops.context import override
from cutlass_conv.planning.request import Options
from cutlass_conv.problem import DType, Pass
from cutlass_conv.tools.check.exactness import Case, fp32_as, run_case
from tests.kernels.hopper.support import (
    KERNELS,
    RESULT,
    binding_of,
    by_name,
    hopper,
    plan_of,
    run_by,
)
from tests.support import assert_exact, integers, kernels, pinned

F16_KERNELS = [spec for spec in KERNELS if spec.dtype is DType.F16]


def ragged_case(spec):
    """Partial tiles on every side, four rows of them, and more iterations than stages."""
    wide = spec.tile.n + 8
    if spec.kind is Pass.WGRAD:
        k = 3 * spec.tile.m + 8
        return Case((3, 72, 15, 13), (k, 72, 2, 3), padding=(1, 0), dtype=spec.dtype)
    c, k = (72, wide) if spec.kind is Pass.FPROP else (wide, 72)
    return Case((3, c, 13, 12), (k, c, 2, 3), padding=(0, 1), dtype=spec.dtype)


@pytest.mark.parametrize(("sm_count", "shuffle"), [(1, None), (2, None), (1, 1), (4, 2)])
@pytest.mark.parametrize("spec", KERNELS, ids=by_name)
def test_is_exact_alone_and_in_pairs(spec, sm_count, shuffle):
    with hopper(sm_count, shuffle) as device:
        run_by(ragged_case(spec), spec, f"cluster_size={min(sm_count, 2)}", device, sm_count)


@pytest.mark.parametrize("spec", F16_KERNELS, ids=by_name)
def test_a_block_with_no_tile_still_loads_for_its_pair(spec):
    if spec.kind is Pass.WGRAD:
        case = Case((1, spec.tile.n, 9, 7), (5 * spec.tile.m, spec.tile.n, 1, 1))
    else:
        case = Case((5, spec.tile.n, 9, spec.tile.m // 10), (spec.tile.n, spec.tile.n, 1, 1))
    with hopper(sm_count=2, shuffle=4) as device:
        step = run_by(case, spec, "cluster_size=2", device, 2)
    assert step.cluster == (2, 1, 1)


@pytest.mark.parametrize("spec", F16_KERNELS, ids=by_name)
def test_one_pixel_and_one_iteration(spec):
    with pinned(spec.name), hopper(sm_count=3) as device:
        ran = assert_exact(Case((1, 8, 1, 1), (8, 8, 1, 1)), device, [RESULT[spec.kind]])
    assert kernels(ran)[0] == spec.name


@pytest.mark.parametrize("spec", [s for s in F16_KERNELS if s.kind is Pass.WGRAD], ids=by_name)
@pytest.mark.parametrize("weight", [(24, 8, 3, 3), (264, 8, 1, 1), (520, 16, 1, 2)])
def test_wgrad_is_split_with_either_tensor_down_the_rows(spec, weight):
    case = Case((5, weight[1], 21, 25), weight, stride=(2, 1), dilation=(1, 2))
    with pinned(spec.name), hopper(sm_count=12, shuffle=3) as device:
        assert kernels(assert_exact(case, device, ["grad_weight"]))[0] == spec.name


@pytest.mark.parametrize("spec", F16_KERNELS, ids=by_name)
def test_work_is_what_the_simulator_counts(spec):
    case = replace(ragged_case(spec), bias=False)
    with pinned(spec.name), cc.simulate("sm_90", sm_count=4) as simulator:
        plan, before = plan_of(case, spec.kind, simulator.info), simulator.counters
        found, _ = run_case(case, "cpu", [RESULT[spec.kind]])
        counted = simulator.counters - before
    assert counted.tensor_macs == sum(step.work.macs for step in plan.steps)
    x, w, dy, _ = case.operands("cpu")
    partials = (sum(step.work.bytes for step in plan.steps) - x.nbytes - w.nbytes - dy.nbytes) // 2
    assert (partials > 0) == (len(plan.steps) > 1)
    assert counted.global_bytes_written == found[RESULT[spec.kind]].nbytes + partials


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_real_values_repeat_bit_for_bit_and_round_once(dtype):
    x, w, dy = torch.randn(4, 72, 14, 11), torch.randn(40, 72, 3, 3), torch.randn(4, 40, 14, 11)
    x, w, dy = (t.to(dtype).contiguous(memory_format=torch.channels_last) for t in (x, w, dy))

    def passes(ops, x, w, dy):
        geometry = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
        gradients = ops.convolution_backward(dy, x, w, None, *geometry, [True, True, False])
        return [t.cpu() for t in (ops.convolution(x, w, None, *geometry), *gradients[:2])]

    runs = []
    for shuffle in (None, 1, 2):
        with hopper(12, shuffle) as device, cc.trace() as ran:
            runs.append(passes(cc, *(t.to(device) for t in (x, w, dy))))
        assert sum(name.startswith("wgmma") for name in kernels(ran)) == 3
    exact = passes(torch.ops.aten, x.double(), w.double(), dy.double())
    for first, *others, expected in zip(*runs, exact, strict=True):
        assert all(torch.equal(first, other) for other in others)
        half_ulp = torch.finfo(dtype).eps / 2
        torch.testing.assert_close(first.double(), expected, rtol=half_ulp, atol=5e-4)


@pytest.mark.slow
def test_tf32_rounds_its_operands_to_nearest():
    """Truncation would make this 1, and bias every sum towards zero."""
    with hopper() as device, fp32_as(DType.TF32), cc.trace() as ran:
        x = torch.full((1, 8, 1, 1), 1 + 0.75 * 2**-10, device=device)
        y = cc.conv2d(x, torch.eye(8, device=device).view(8, 8, 1, 1))
    assert kernels(ran)[0].startswith("wgmma_fprop_tf32")
    assert (y == 1 + 2**-10).all()


def test_a_cached_plan_follows_its_tensors_and_encodes_nothing(monkeypatch):
    def operands():
        x, w = integers(2, 16, 5, 7), integers(8, 16, 3, 3)
        return [t.contiguous(memory_format=torch.channels_last) for t in (x, w)]

    with hopper() as device:
        first, second = ([t.to(device) for t in operands()] for _ in range(2))
        kept = cc.conv2d(*first)
        monkeypatch.setattr(binding_of(device).device, "encode", None)
        with cc.trace() as ran:
            found = cc.conv2d(*second)
    assert kernels(ran)[0].startswith("wgmma")
    for y, (x, w) in ((kept, first), (found, second)):
        assert torch.equal(y.cpu().double(), torch.conv2d(x.cpu().double(), w.cpu().double()))


def test_a_device_with_all_its_sms_can_be_planned_for_as_if_it_had_few():
    """As `hopper` does on a GPU."""
    spec, grids = F16_KERNELS[2], []
    for sm_count in (None, 2):
        with cc.simulate("sm_90"), override(Options(sm_count=sm_count)), pinned(spec.name):
            grids.append(assert_exact(ragged_case(spec), "cpu", ["output"]).launches[0].grid[0])
    assert grids[0] > grids[1] == 2
