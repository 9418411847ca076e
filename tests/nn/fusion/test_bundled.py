"""A fused model where only a bundle's general kernels can be had."""

import pytest
import torch
from torch.nn import functional as F

import cutlass_conv as cc
from cutlass_conv.dispatch import choice
from cutlass_conv.generator.bundle import Prebuilt
from cutlass_conv.ops.operator import OPERATORS
from tests.nn.fusion.test_engine import Layers
from tests.support import kernels

GENERAL = "mma_fprop_f16_128x32x32_4stage", "mma_strided_dgrad_f16_128x32x32_4stage", "copy_b16"


@pytest.fixture
def _general_kernels_only(monkeypatch):
    monkeypatch.setattr(choice, "prebuilt_kernels", lambda _: Prebuilt(frozenset(GENERAL), True))
    yield
    for operator in OPERATORS.values():
        operator.forget_plans()


@pytest.mark.usefixtures("_general_kernels_only")
def test_the_convolutions_stay_ours_and_pytorch_does_the_rest():
    def wiring(m, x):
        y = F.silu(F.group_norm(m.a(x).tanh() + m.b(x), 2))
        return F.max_pool2d(F.silu(m.up(y) + m.up(x).cumsum(2)), 2)

    model, x = Layers(wiring, 2).eval().half(), torch.randn(2, 8, 6, 5).half()
    fused = cc.fuse(model, x)
    warning = pytest.warns(cc.FallbackWarning, match="no kernel can be had for some passes")
    with warning, cc.simulate("sm_80", sm_count=7), cc.strict(), cc.trace() as ran:
        found = fused(x)
    torch.testing.assert_close(found, model(x), rtol=1e-2, atol=1e-2)
    assert [kernels(ran).count(name) for name in GENERAL[:2]] == [2, 2]
