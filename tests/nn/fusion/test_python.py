"""Awkward Python code gives what it gave, with the block inside it still fused."""

import functools
import random

import numpy as np
import pytest
import torch
from torch import nn

import cutlass_conv as cc
from cutlass_conv.nn.fusion import fuse
from cutlass_conv.nn.fusion.engine import heads
from cutlass_conv.nn.fusion.report import Reason
from tests.nn.fusion.support import Net, assert_same, block, checked, images, steps
from tests.support import HAS_TORCHSCRIPT

BLOCK = ["batch norm relu", "batch norm add relu"]
OUTSIDE = torch.linspace(-1, 1, 96).view(1, 8, 3, 4).numpy()


def on_values(m, x):
    y = m.inner(x)
    return m.bn(m.a(y)) if x.mean() > 0 else m.b(y)


def on_item(m, x):
    return m.inner(x) * x.max().item()


def on_size(m, x):
    return m.inner(x) if x.shape[0] > 1 else -m.inner(x)


def on_len(m, x):
    return m.inner(x) * len(x)


def on_range(m, x):
    return m.inner(x) * sum(range(x.size(2)))


def on_rank_after_squeeze(m, x):
    y = m.inner(x).mean((2, 3)).squeeze()
    return y if y.dim() == 2 else -y


def on_type_of_size(m, x):
    return m.inner(x) * (2 if type(x.size(0)) is int else 3)


def on_size_as_text(m, x):
    return m.inner(x) * len(f"{x.numel() * 3}")


def on_each_image(m, x):
    return torch.stack([image.flip(0) for image in m.inner(x)])


def in_pairs_of_rows(m, x):
    return sum(part.sum() for part in m.inner(x).split(2, dim=2))


def with_a_tensor_from_outside(m, x):
    return m.inner(torch.from_numpy(OUTSIDE)) + x.mean()


def with_python_random(m, x):
    return m.inner(x) * (1 + 0 * random.random())


def with_autocast(m, x):
    y = m.inner(x)
    with torch.autocast("cpu"):
        return y @ y.mT


def with_a_counter(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return m.inner(x) * m.calls


def with_a_running_buffer(m, x):
    m.bn.running_mean.data.add_(x.mean())
    return m.bn(m.inner(x))


def with_the_last_input(m, x):
    m.last, before = x.mean(), getattr(m, "last", 0)
    return m.inner(x) + before


def with_a_generator_of_its_own(m, x):
    return m.inner(x) * float(m.generator.normal())


def on_what_a_child_saw(m, x):
    y = m.inner(m.child(x))
    return y.flip(2) if m.child.flip else y


def notes_the_shape(m, x):
    m.flip = x.shape[2] > x.shape[3]
    return x


def on_identity_after_dropout(m, x):
    y = m.inner(x)
    return y if nn.functional.dropout(y, 0.5, m.training) is y else -y


def with_a_tensor_as_a_fill_value(m, x):
    return m.inner(x) + x.new_full((x.shape[3],), m.bn.running_var[0])


def with_a_max_norm(m, x):
    m.a.weight.data = torch.renorm(m.a.weight.data, 2, 0, 0.1)
    y = m.a(x)
    return m.inner(y) if y.sum().isfinite() else y


def on_a_float_that_changes(m, x):
    m.level = getattr(m, "level", 1.0) * 0.5
    return m.inner(x) * m.level


@pytest.mark.parametrize(
    "wiring",
    [
        on_values,
        on_item,
        with_python_random,
        on_size,
        on_len,
        on_range,
        on_rank_after_squeeze,
        on_type_of_size,
        on_size_as_text,
        on_each_image,
        in_pairs_of_rows,
        with_autocast,
        with_a_tensor_from_outside,
        with_a_counter,
        with_a_running_buffer,
        with_the_last_input,
        with_a_generator_of_its_own,
        on_what_a_child_saw,
        on_identity_after_dropout,
        with_a_tensor_as_a_fill_value,
        on_a_float_that_changes,
        with_a_max_norm,
    ],
)
def test_python_code_keeps_its_meaning(wiring):
    members = {"child": Net(notes_the_shape), "generator": np.random.default_rng(0)}
    model = Net(wiring, inner=block(), **members)
    fused = checked(model, [(2, 8, 6, 5), (1, 8, 7, 9), (2, 8, 6, 5)])
    assert all(map(str.startswith, steps(fused), BLOCK))
    assert len(steps(fused)) >= 2
    if wiring is with_a_tensor_as_a_fill_value:
        assert not fused.report.kept
    if wiring is on_values:
        assert str(fused.report).endswith(f"(model): {Reason.VALUES.value}")
        for shift in (-1, 1):
            assert_same(fused, model, images() + shift)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
def test_a_scripted_function_that_works_in_place():
    @torch.jit.script
    def swish_(x):
        return x.mul_(torch.sigmoid(x))

    def wiring(m, x):
        swish_(y := m.a(x))
        return m.b(y)

    assert steps(checked(Net(wiring))) == ["sigmoid mul", ""]


def test_the_report_names_the_module_that_stays_python_and_those_round_it():
    def wiring(m, x):
        y = m.inner(x)
        return (m.bn(m.a(y)) + x).relu()

    fused = checked(Net(wiring, inner=Net(on_values, inner=block())))
    assert fused.report.kept == {"": Reason.PARENT, "inner": Reason.VALUES}
    assert [one.layer for one in fused.report.fused][:2] == ["inner.inner.a", "inner.inner.b"]
    assert steps(fused)[-1] == "batch norm add relu"


def test_a_coarser_type_inside_the_model_is_no_reason_to_doubt_it():
    model = Net(lambda m, x: m.inner(x.bfloat16()).float(), inner=block().bfloat16())
    assert steps(fuse(model, images())) == BLOCK


def test_a_wrong_rewrite_is_caught_on_the_example(monkeypatch):
    monkeypatch.setattr(heads, "_activation", lambda node: ("none", 0.0))
    model = block()
    with pytest.warns(cc.FallbackWarning, match="not fused, since its fused result .* differed"):
        fused = fuse(model, images())
    assert fused.report.kept == {"": Reason.UNCHECKED}
    assert_same(fused, model, images())


def test_type_checks_take_the_real_branch_and_are_fused():
    def wiring(m, x):
        assert x.dim() == len(x.shape) == 4
        is_plain = isinstance(x, torch.Tensor) and isinstance(x.shape[0], int)
        return m.bn(m.a(x)) if is_plain else x

    fused = checked(Net(wiring))
    assert (steps(fused), fused.report.kept) == (["batch norm"], {})


def test_a_branch_on_the_dtype_follows_to():
    model = Net(lambda m, x: m.inner(x) * (2 if x.dtype is torch.float64 else 3), inner=block())
    assert_same(fuse(model, images()).double(), model.double(), images().double())


def test_a_tensor_stored_outside_the_model_is_still_stored():
    seen = []

    def wiring(m, x):
        seen.append(y := m.a(x))
        return m.bn(y)

    model, x = Net(wiring), images()
    fused = fuse(model, x)
    seen.clear()
    assert_same(fused, model, x)
    torch.testing.assert_close(*seen)


def test_a_setting_that_changes_only_on_other_inputs():
    def outer(m, x):
        m.inner.flipped = bool(x.mean() > 0)
        return m.inner(x)

    model = Net(outer, inner=Net(lambda m, x: -m.a(x) if m.flipped else m.a(x), flipped=False))
    fused = fuse(model, images() - 1)
    for shift in (1, -1):
        assert_same(fused, model, images() + shift)


class Collector:
    def __init__(self):
        self.seen = []

    def hook(self, module, args, output):
        self.seen.append(output.clone())


@pytest.mark.parametrize("wrap", [lambda hook: hook, functools.partial])
@pytest.mark.parametrize("name", ["a", "other_bn", ""])
def test_hooks_see_what_they_saw_before(name, wrap):
    model, collector, x = block(), Collector(), images()
    model.get_submodule(name).register_forward_hook(wrap(collector.hook))
    fused = fuse(model, x)
    collector.seen.clear()
    assert_same(fused, model, x)
    ours, theirs = collector.seen
    torch.testing.assert_close(ours, theirs, check_stride=True)
    assert steps(fused) == BLOCK


def test_hooks_that_change_values():
    model = block()
    model.b.register_forward_pre_hook(lambda _, args: args[0] * 2)
    model.bn.register_forward_hook(lambda *call: call[2] - 1)
    checked(model)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_by_hook():
    model = block()
    nn.utils.weight_norm(model.a)
    model.a.weight_g.data *= 2
    assert_same(fuse(model, images()), model, images())


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
def test_a_scripted_part():
    inner = torch.jit.trace(nn.Conv2d(8, 8, 1), images())
    fused = checked(Net(lambda m, x: m.block(m.inner(x)), inner=inner, block=block()))
    assert (steps(fused), fused.report.kept["inner"]) == (BLOCK, Reason.FOREIGN)


def test_options_other_than_the_examples_run_the_original_forward():
    class Options(Net):
        def forward(self, x, negate=False, *, extra=None):
            y = self.bn(self.a(x))
            return {"y": -y if negate else y, "rest": [x if extra is None else extra]}

    model, x = Options(None), images()
    fused = fuse(model, x)
    assert steps(fused) == ["batch norm"]
    for options in ({}, {"negate": True}, {"extra": -x}):
        assert_same(*(functools.partial(m, **options) for m in (fused, model)), x)


def test_a_model_with_its_own_call():
    class Negated(Net):
        def __call__(self, x):
            return -super().__call__(x)

    assert steps(checked(Negated(lambda m, x: m.bn(m.a(x))))) == ["batch norm"]


def test_a_hook_that_comes_after_fusing_is_called():
    model, collector = block(), Collector()
    fused = fuse(model, images())
    fused(images())
    fused.bn.register_forward_hook(collector.hook)
    assert_same(fused, model, images())
    assert len(collector.seen) == 1


def test_the_models_own_error_comes_through():
    with pytest.raises(RuntimeError, match="to have 8 channels"):
        fuse(block(), images(1, 3, 5, 5))
