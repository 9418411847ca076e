import copy

import pytest
import torch
from torch import nn

import cutlass_conv as cc
from cutlass_conv.nn.fusion import backend, compiling
from tests.nn.fusion.support import Net, assert_same, block, images
from tests.nn.fusion.test_python import on_values, with_autocast
from tests.nn.fusion.wirings import CASES


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", CASES)
def test_graphs_that_invite_a_wrong_rewrite(name):
    model = Net(CASES[name][0])
    assert_same(torch.compile(model, backend=backend, fullgraph=True), model, images())


@pytest.mark.parametrize("wiring", [on_values, with_autocast])
def test_graph_breaks_and_mode_switches(wiring):
    model = Net(wiring, inner=block())
    compiled = torch.compile(model, backend=backend)
    for shift in (1, -1):
        assert_same(compiled, model, images() + shift, tolerance=1e-2)


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("options", [None, {"then": "aot_eager"}])
def test_a_block_is_two_launches_with_live_weights(converted, options, device):
    reference = block().to(device, torch.float16, memory_format=torch.channels_last)
    model = cc.convert(copy.deepcopy(reference)) if converted else reference
    compiled = torch.compile(model, backend=backend, options=options, fullgraph=True)
    for shape in ((2, 8, 6, 5), (2, 8, 6, 5), (3, 8, 7, 9), (4, 8, 5, 6)):
        x = images(*shape).to(device, torch.float16, memory_format=torch.channels_last)
        with cc.trace() as ran:
            assert_same(compiled, reference, x, tolerance=5e-3)
        assert (len(ran.launches), ran.copies) == (2, [])
        for each in {model, reference}:
            each.a.weight.data.neg_()
            each.bn.running_mean.data += 0.5
    assert ran.launches[-1].kernel.endswith("_add_relu")


@pytest.mark.slow
def test_inductor_takes_what_is_left(device):
    def wiring(m, x):
        y = nn.functional.silu(m.norm(m.a(x)))
        return m.b(torch.cat([y, x], 1)[:, 4:12]).softmax(1)

    model = Net(wiring, norm=nn.GroupNorm(2, 8)).to(device, torch.float16)
    compiled = torch.compile(model, backend=backend, options={"then": "inductor"})
    with cc.trace() as ran:
        assert_same(compiled, model, images().to(device, torch.float16), tolerance=5e-3)
    assert any(launch.kernel.startswith("merge_moments") for launch in ran.launches)


def test_autocast():
    model = block()
    with torch.autocast("cpu"):
        assert_same(torch.compile(model, backend=backend), model, images(), tolerance=3e-2)


def test_registering_twice_is_harmless_and_options_are_checked():
    compiling.register()
    with pytest.raises(Exception, match="takes 'then' and"):
        torch.compile(block(), backend="cutlass_conv", options={"fast": True})(images())
