"""ResNet-50 at batch 128 in fp16, channels-last, as planned for an H100. Nothing is run."""

from functools import cache

import pytest
import torch
import torchvision

from cutlass_conv.ops.geometry import Geometry, make_problem
from cutlass_conv.planning.choice import choose
from cutlass_conv.planning.cost import peak_macs
from cutlass_conv.planning.plan import Mapped
from cutlass_conv.planning.request import Request, Task
from cutlass_conv.planning.views import View, packed_strides
from cutlass_conv.problem import Axis, DType, Pass, Problem
from tests.hopper.support import H100, families


@cache
def layers():
    found = []

    def note(conv, inputs, output):
        geometry = Geometry(conv.stride, conv.padding, conv.dilation, False, (0, 0), conv.groups)
        shapes = inputs[0].shape, conv.weight.shape, output.shape
        found.append(make_problem(*shapes, geometry, DType.F16))

    with torch.device("meta"):
        model = torchvision.models.resnet50()
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.register_forward_hook(note)
        model(torch.empty(128, 3, 224, 224))
    assert len(found) == 53
    return found


def plan_for(problem, kind):
    h, w = problem.rows, problem.columns
    shapes = {
        "x": (problem.n, h.size, w.size, problem.c),
        "w": (problem.k, h.taps, w.taps, problem.c),
        "y": (problem.n, h.out, w.out, problem.k),
    }
    views = (
        View(name, slot, problem.dtype, shape, packed_strides(shape))
        for slot, (name, shape) in enumerate(shapes.items())
    )
    return choose(Request((Task(kind, problem, *views),), slots=3), H100)


def planned(*kinds):
    """The image needs no gradient."""
    return [
        (problem, plan_for(problem, kind))
        for kind in kinds
        for problem in layers()[kind is Pass.DGRAD :]
    ]


def figures(kind):
    """The useful share of MACs, SM fill weighted by time, and modelled time over the floor."""
    plans = planned(kind)
    works = [step.work for _, plan in plans for step in plan.steps]
    products = [work for work in works if work.macs]
    rate, bandwidth = peak_macs(DType.F16, H100), H100.arch.bandwidth_tbs * 1e12
    floor = sum(max(p.macs / rate, p.fewest_bytes / bandwidth) for p, _ in plans)
    return (
        sum(problem.macs for problem, _ in plans) / sum(work.macs for work in works),
        sum(w.fill * w.seconds(H100) for w in products) / sum(w.seconds(H100) for w in products),
        sum(work.seconds(H100) for work in works) / floor,
    )


def test_training_runs_on_few_wgmma_builds():
    plans = planned(*Pass)
    on_wgmma = sum(problem.flops for problem, plan in plans if families(plan) == {"hopper"})
    share = on_wgmma / sum(problem.flops for problem, _ in plans)
    builds = {kernel for _, plan in plans for kernel in plan.kernels if kernel.family == "hopper"}
    print(f"{share:.1%} of FLOPs on {len(builds)} sm_90a builds")
    assert share >= 0.85
    assert len(builds) <= 16


def test_only_the_stem_copies():
    assert {problem.c for problem, plan in planned(*Pass) if plan.copies} == {3}


@pytest.mark.parametrize("kind", Pass)
def test_each_pass_is_near_its_roofline(kind):
    useful, fill, ratio = figures(kind)
    print(f"{kind.value}: {useful:.1%} of MACs useful, SM fill {fill:.1%}, {ratio:.2f}x the floor")
    assert useful >= 0.9
    assert fill >= 0.9
    assert ratio <= 1.3


def test_a_narrow_wgrad_fills_the_gpu_and_its_tiles():
    axis = Axis(56, 56, 3, pad=1)
    problem = Problem(128, 64, 64, axis, axis)
    product, _ = plan_for(problem, Pass.WGRAD).steps
    assert product.kernel.family == "hopper"
    assert 0.9 * 132 <= product.grid[0] <= 132
    assert product.work.fill >= 0.9
    assert problem.macs / product.work.macs > 0.99


@pytest.mark.parametrize("kind", Pass)
@pytest.mark.parametrize(("n", "h", "w"), [(256, 256, 256), (1, 5120, 8192)])
def test_2_gib_tensors_are_cut_by_batch_or_by_rows(kind, n, h, w):
    plan = plan_for(Problem(n, 64, 64, Axis(h, h, 3, pad=1), Axis(w, w, 3, pad=1)), kind)
    assert families(plan) == {"hopper"}
    assert len(plan.steps) > 1
    maps = [b for step in plan.steps for b in step.buffers if isinstance(b, Mapped)]
    assert max(buffer.size for buffer in maps) < 2**31


@pytest.mark.parametrize(("c", "taps", "is_cooperative"), [(512, 3, True), (64, 1, False)])
def test_long_sums_cooperate_and_short_ones_take_turns(c, taps, is_cooperative):
    axis = Axis(28, 28, taps, pad=taps // 2)
    (step,) = plan_for(Problem(128, c, 512, axis, axis), Pass.FPROP).steps
    assert (step.kernel.tile.is_cooperative, step.cluster) == (is_cooperative, (2, 1, 1))
