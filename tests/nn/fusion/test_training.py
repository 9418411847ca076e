"""Fused training steps on our kernels."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import cutlass_conv as cc
from benchmarks import training_step
from cutlass_conv.nn.fusion import backend
from tests.nn.fusion.trainees import assert_trains_alike, distance, residual_network, step
from tests.support import few_sms, kernels

pytestmark = pytest.mark.slow  # each epilogue is a build
SHAPE = 4, 8, 14, 12


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("options", [None, {"then": "inductor"}])
def test_a_residual_network_matches_float64(device, options):
    shapes = [SHAPE, SHAPE] if options else [SHAPE, (3, 8, 11, 13), (2, 8, 9, 16)]
    with cc.trace() as ran:
        assert_trains_alike(residual_network(), shapes, device=device, options=options)
    assert {"merge_moments_f64", "merge_gradients_f64"} <= set(kernels(ran))


class Mixed(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        with torch.autocast(x.device.type, torch.float16):
            return self.model(x)


@pytest.mark.parametrize(
    ("arch", "norm"),
    [("sm_90", nn.BatchNorm2d), ("sm_80", partial(nn.GroupNorm, 4))],
    ids=["batch", "group"],
)
def test_under_autocast_it_is_as_near_to_float64_as_pytorch_and_repeats(arch, norm):
    """With SiLU: behind a ReLU, one flipped sign would decide who is nearer."""
    model, x = residual_network(norm, nn.SiLU), torch.randn(SHAPE)
    model[3] = nn.Identity()  # as would a tie in the max-pool
    exact = step(copy.deepcopy(model).double(), x.double())
    runs = []
    for shuffle in (None, 1):
        with few_sms(4, shuffle, arch) as device, cc.trace() as ran:
            ours, theirs = (Mixed(copy.deepcopy(model)).to(device) for _ in range(2))
            runs.append(step(torch.compile(ours, backend=backend), x.to(device)))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    for found, eager, wanted in zip(runs[0], step(theirs, x.to(device)), exact, strict=True):
        if wanted:
            assert distance(found, wanted) <= 2 * distance(eager, wanted) + 1e-4
    assert not [one for one in ran.copies if one.operand == "weight" and one.reason == "layout"]
    assert [one.grad.stride() for one in ours.parameters()] == [
        one.stride() for one in ours.parameters()
    ]


def test_explain_and_warmup_see_the_launches_of_a_compiled_step(device):
    compiled = torch.compile(residual_network().to(device, torch.float64), backend=backend)
    x = torch.randn(SHAPE, dtype=torch.float64, device=device)
    plan, built = cc.explain(compiled, x), cc.warmup(compiled, x)
    with cc.trace() as ran:
        compiled(x).sum().backward()
    assert list(plan.launches) == kernels(ran)
    assert set(built) == set(kernels(ran))
    assert plan.passes[0].site.layer == plan.passes[-1].site.layer == "_orig_mod.0"


def test_resnet50_makes_at_most_six_passes_outside_its_convolutions():
    (*_, eager), (*_, ours) = training_step.rows()
    assert float(ours) <= 6 < 9 < float(eager)
