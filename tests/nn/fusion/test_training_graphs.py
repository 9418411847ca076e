"""The backend's rewriting of a training step, with PyTorch in place of the kernels."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import cutlass_conv as cc
from cutlass_conv.nn.fusion import backend, backend_report, engine
from cutlass_conv.nn.fusion.report import Obstacle
from tests.nn.fusion.support import Net, images
from tests.nn.fusion.trainees import assert_trains_alike, residual_network, step
from tests.nn.fusion.wirings import CASES

ONE, TWO = [(2, 8, 6, 5)] * 2, [(2, 8, 9, 8), (3, 8, 12, 11), (4, 8, 10, 13)]
NORMS = {
    "batch": nn.BatchNorm2d,
    "plain batch": partial(nn.BatchNorm2d, affine=False, track_running_stats=False),
    "frozen": lambda c: nn.BatchNorm2d(c).eval(),
    "fixed": lambda c: nn.BatchNorm2d(c).eval().requires_grad_(False),
    "group": partial(nn.GroupNorm, 4),
    "instance": partial(nn.InstanceNorm2d, affine=True),
    "synchronized, alone": nn.SyncBatchNorm,
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def left_to_pytorch(model, x):
    return {one.what for one in backend_report(model, x).unfused if "_" in one.what}


@pytest.mark.parametrize("norm", NORMS)
def test_a_residual_network(norm):
    model = residual_network(NORMS[norm])
    assert not [what for what in left_to_pytorch(model, images(*TWO[0])) if "norm" in what]
    assert_trains_alike(model, TWO if norm in ("batch", "group") else TWO[:1] * 2, fullgraph=True)


def test_what_the_epilogues_take():
    report = backend_report(residual_network(), images(*TWO[0]))
    counts = [report.count(one) for one in ("moments", "gradient sums", "relu backward", "add")]
    assert counts == [8, 5, 5, 3]
    assert report.count("bias gradient") == 4
    assert ("4.branch.3", ("relu backward", "gradient sums")) in [
        (f.layer, f.steps) for f in report.fused
    ]


@pytest.mark.parametrize(
    "activation",
    [
        *(nn.ReLU6(True), nn.LeakyReLU(0.2), nn.LeakyReLU(0.2, True), nn.SiLU(), nn.Mish()),
        *(nn.GELU(), nn.GELU("tanh"), nn.Hardswish(), nn.Hardsigmoid(), nn.Tanh(), nn.Sigmoid()),
        *(nn.ELU(0.7), nn.ELU(0.7, True), nn.SELU(), nn.CELU(0.7), nn.Softplus(2, 3)),
    ],
    ids=str,
)
def test_an_activations_gradient_is_in_the_epilogue(activation):
    model = Net(lambda m, x: m.b(m.activation(m.bn(m.a(x)) * 3)), activation=activation).train()
    assert not [what for what in left_to_pytorch(model, images()) if "backward" in what]
    if isinstance(activation, nn.Hardsigmoid):  # PyTorch's 1/6 is in fp32 even here
        model, x = model.double(), images().double()
        found, expected = (
            step(one, x)[1] for one in (torch.compile(model, backend=backend), model)
        )
        torch.testing.assert_close(found[:3], expected[:3], rtol=1e-6, atol=1e-6)
    else:
        assert_trains_alike(model, ONE[:1], fullgraph=True)


@pytest.mark.parametrize("name", CASES)
def test_graphs_that_invite_a_wrong_rewrite(name):
    model = Net(CASES[name][0]).train()
    try:
        step(copy.deepcopy(model), images())
    except RuntimeError:
        pytest.skip("PyTorch cannot train it either")
    assert_trains_alike(model, ONE[:1])


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.5


def _block(m, x):
    return m.b(m.bn(m.a(x)).relu())


WIRINGS = {
    "a layer twice": lambda m, x: _block(m, _block(m, x)),
    "dropout": lambda m, x: m.b(F.dropout(m.bn(m.a(x)).relu(), 0.3)),
    "own function": lambda m, x: m.b(_StraightThrough.apply(m.bn(m.a(x)))),
    "cat": lambda m, x: m.b(torch.cat([m.bn(m.a(x)).relu(), x], 1)[:, 4:12]),
    "many results": lambda m, x: (y := m.bn(m.a(x)), y.relu(), m.b(y).flatten(1)),
    "running statistics read": lambda m, x: _block(m, x) * m.bn.running_var.clone()[:, None, None],
    "graph break": lambda m, x: (
        y := _block(m, x),
        torch._dynamo.graph_break(),
        m.other_bn(m.a(y)),
    )[2],
    "transposed": lambda m, x: m.bn(F.conv_transpose2d(_block(m, x), m.a.weight, None, 2, 1, 1)),
    "uneven padding": lambda m, x: cc.conv2d(_block(m, x), m.a.weight[..., :2], padding="same"),
    "1d": lambda m, x: F.conv1d(
        F.instance_norm(F.conv1d(x.flatten(2), m.a.weight[:, :, 0])).relu(), m.b.weight[..., 0]
    ),
    "3d": lambda m, x: F.max_pool3d(
        F.group_norm(F.conv3d(x[:, :, None], m.a.weight[:, :, None]), 2), (1, 2, 2)
    ),
    **{
        f"{mode} {list(given)}": partial(
            lambda m, x, **k: m.b(F.interpolate(m.a(x), **k)), mode=mode, **given
        )
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        for given in ({"scale_factor": 2}, {"size": (7, 9)})
    },
    "antialias": lambda m, x: F.interpolate(
        m.a(x), scale_factor=0.7, mode="bilinear", antialias=True
    ),
    "corners": lambda m, x: F.interpolate(
        m.a(x), scale_factor=1.7, mode="bilinear", align_corners=True
    ),
}


@pytest.mark.parametrize("name", WIRINGS)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_wirings(name):
    assert_trains_alike(Net(WIRINGS[name]).train(), ONE)


def test_a_checkpoint_saves_only_its_input_and_updates_statistics_once():
    reference = Net(lambda m, x: m.other_bn(_block(m, x))).train().double()
    model, x = copy.deepcopy(reference), images().double()
    model.wiring = lambda m, x: m.other_bn(checkpoint(_block, m, x, use_reentrant=False))
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    torch.testing.assert_close(step(compiled, x), step(reference, x))
    assert backend_report(model, x).count("normalize") == 1  # as the backward pass convolves again


def test_a_cumulative_average():
    model = Net(_block).train()
    model.bn.momentum = None
    assert_trains_alike(model, ONE * 2)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_caller_may_change_results_and_inputs_as_in_eager_mode(channels_last):
    def wiring(m, x):
        y, z = m.a(x.clone()).relu(), m.b(x.clone())
        return y.clone(), torch.cat([z, z * 2], 1), m.b(z)

    def loss(results, _):
        return sum(one.mul_(2).sum() for one in results)

    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = Net(wiring).to(memory_format=layout)
    compiled = assert_trains_alike(model, ONE, loss)
    x = images().double()
    total = compiled(x)[2].sum()
    x.zero_()
    assert torch.autograd.grad(total, model.b.weight)[0].any()


def penalty(results, x):
    (slopes,) = torch.autograd.grad(results[0].sum(), x, create_graph=True)
    return results[0].sin().sum() + slopes.square().sum()


@pytest.mark.parametrize("name", ["a layer twice", "dropout", "own function", "graph break"])
def test_a_gradient_penalty(name):
    assert_trains_alike(Net(WIRINGS[name]).train(), ONE, penalty)


def test_a_gradient_penalty_through_views_and_a_head_outside_the_graph():
    def loss(results, x):
        return penalty([(results[0].sum((2, 3)) + results[1].mean((2, 3))).tanh()], x)

    assert_trains_alike(Net(lambda m, x: _block(m, x).chunk(2, 1)).train(), ONE, loss)


def test_a_gradient_penalty_refuses_other_random_numbers(monkeypatch):
    monkeypatch.setattr(torch, "set_rng_state", lambda state: None)
    model = Net(WIRINGS["dropout"]).train()
    with pytest.raises(RuntimeError, match="other random numbers"):
        assert_trains_alike(model, ONE, penalty)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_result_gets_the_gradient_that_reaches_it_through_another(dynamic):
    def loss(results, _):
        results[0].register_hook(torch.neg)
        (slopes,) = torch.autograd.grad(results[1].sin().sum(), results[0], retain_graph=True)
        return (results[1] * slopes).sum()

    model = Net(lambda m, x: (y := _block(m, x), m.other_bn(m.a(y)).relu())).train()
    assert_trains_alike(model, TWO, loss, fullgraph=True, dynamic=dynamic)
    assert backend_report(model, images().double()).count("moments") == 2


def test_a_region_without_autocast_has_its_gradient_in_fp32():
    def wiring(m, x):
        y = m.a(x).float().detach()
        with torch.autocast("cpu", enabled=False):
            return m.line(y)

    model, x = Net(wiring, line=nn.Linear(5, 5)), images()
    gradients = []
    for each in (torch.compile(model, backend=backend), model):
        with torch.autocast("cpu"):
            y = each(x)
        gradients += torch.autograd.grad(y, model.line.bias, torch.full_like(y, 1 + 2**-12))
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=0)


def test_unfused_training_keeps_autograds_own_graph():
    model = Net(lambda m, x: (m.a(x), m.b(x).sqrt()))
    first, second = torch.compile(model, backend=backend, options={"fuse_training": False})(
        images()
    )
    first.sum().backward()
    assert model.b.weight.grad is None
    second.sum().backward()


def test_a_gradient_penalty_under_spectral_norm():
    model = residual_network(NORMS["group"], nn.SiLU)
    nn.utils.parametrizations.spectral_norm(model[0])
    assert_trains_alike(model, TWO[:1] * 2, penalty)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_retained_graph(dynamic):
    def twice(results, _):
        results[0].sum().backward(retain_graph=True)
        return results[0].square().sum()

    assert_trains_alike(Net(_block).train(), TWO[:1], twice, dynamic=dynamic)


def test_a_graph_is_retained_after_one_that_was_not():
    compiled = torch.compile(Net(_block).train(), backend=backend)
    compiled(images()).sum().backward()
    loss = compiled(images()).square().sum()
    first, second = (torch.autograd.grad(loss, compiled.a.weight, retain_graph=True) for _ in "12")
    assert torch.equal(*first, *second)


def test_training_mode_without_gradients():
    model = residual_network().double()
    reference, x = copy.deepcopy(model), images(*TWO[0]).double()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend=backend)(x), reference(x))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("norm", ["batch", "frozen", "group", "instance"])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU, nn.Identity])
def test_no_more_is_saved_than_pytorch_saves(norm, activation):
    def saved_bytes(model):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(x)
        weights = {one.untyped_storage() for one in model.state_dict().values()}
        return sum(size for storage, size in sizes.items() if storage not in weights)

    model, x = residual_network(NORMS[norm], activation), images(*TWO[0])
    share = saved_bytes(torch.compile(model, backend=backend)) / saved_bytes(model)
    assert share <= (0.8 if activation is nn.SiLU else 1)


def test_a_fault_in_the_rewrite_leaves_the_step_unfused(monkeypatch):
    monkeypatch.setattr(engine, "find_groups", None)
    with pytest.warns(cc.FallbackWarning, match="runs unfused"):
        assert_trains_alike(Net(_block).train(), ONE)


def test_the_report_names_a_norm_that_is_left_and_changes_nothing():
    model = Net(_block).train()
    model.bn.weight.data = model.bn.weight.data.repeat(2)[::2]
    before = copy.deepcopy(model.state_dict())
    left = [one for one in backend_report(model, images()).unfused if one.layer == "bn"]
    assert Obstacle.OTHER_NORM in {one.why for one in left}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.a.weight.grad is None
    assert_trains_alike(model, ONE)
