"""What the engine makes of the steps between convolutions, in every rank, run on PyTorch."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cutlass_conv as cc
from cutlass_conv.nn.fusion import fuse
from cutlass_conv.nn.fusion.engine import norms
from tests.nn.fusion.support import checked, left, steps
from tests.support import few_sms, integers

CASES = {}


def case(taken, passes=(), ranks=(1, 2, 3)):
    """`taken` is what each convolution takes over, and `passes` all that is left."""

    def register(wiring):
        for rank in ranks:
            CASES[f"{wiring.__name__}-{rank}d"] = wiring, rank, taken, list(passes)
        return wiring

    return register


class Layers(nn.Module):
    def __init__(self, wiring, rank):
        super().__init__()
        conv, transposed = (getattr(nn, f"Conv{kind}{rank}d") for kind in ("", "Transpose"))
        self.wiring, self.rank, self.pixels = wiring, rank, tuple(range(2, rank + 2))
        self.a, self.b, self.valid = conv(8, 8, 3, padding=1), conv(8, 8, 1), conv(8, 8, 3)
        self.wide, self.up, self.sparse = (
            conv(16, 8, 3, padding=1),
            transposed(8, 8, 4, 2, 1),
            transposed(8, 8, 1, 2),
        )
        self.gain, self.shift = (nn.Parameter(torch.randn(8)) for _ in range(2))

    def spread(self, vector):
        return vector.view(*vector.shape, *[1] * self.rank)

    def forward(self, x):
        return self.wiring(self, x)


@case(["silu add div"])
def add_after_the_activation(m, x):
    return (F.silu(m.a(x)) + x) / 1.5


@case(["", "sigmoid mul"])
def gate(m, x):
    return m.b(x) * m.a(x).sigmoid()


@case(["add silu"], ["moments"])
def embedding_for_each_sample(m, x):
    embedding = m.spread(x.mean(m.pixels))
    return F.silu(m.a(x) + embedding)


@case(["leaky_relu", "add"])
def raw_and_activated(m, x):
    y = m.a(x)
    return m.a(F.leaky_relu(y)) + y


@case(["prelu elu softplus rsub clamp"])
def other_activations(m, x):
    return (1 - F.softplus(F.selu(F.prelu(m.a(x), m.gain)), 2)).clamp(-1, 1)


@case(["tanh moments", ""], ["group norm"])
def transposed_with_an_epilogue(m, x):
    return m.b(F.group_norm(m.up(x).tanh(), 2))


@case([""], ["relu", "copy"])
def transposed_with_pixels_that_no_tap_reaches(m, x):
    return m.sparse(x).relu()


@case(["add moments", ""], ["group norm, silu"])
def group_norm(m, x):
    return m.b(F.silu(F.group_norm(m.a(x) + x, 4, m.gain, m.shift)))


@case(["moments", ""], ["group norm, leaky_relu"])
def instance_norm(m, x):
    return m.b(F.leaky_relu(F.instance_norm(m.a(x), weight=m.gain)))


@case(["moments", ""], ["sub, mul, relu"])
def instance_norm_by_hand(m, x):
    y = m.a(x)
    centered = y - y.mean(m.pixels, keepdim=True)
    return m.b((centered * (centered.pow(2).mean(m.pixels, keepdim=True) + 1e-5).rsqrt()).relu())


@case(["moments", ""], ["sub, div, mul, silu"])
def group_norm_by_hand(m, x):
    y = m.a(x)
    grouped = y.reshape(len(y), 2, -1)
    variance, mean = torch.var_mean(grouped, -1, keepdim=True)
    normalized = ((grouped - mean) / (variance + 1e-5).sqrt()).view(y.shape)
    return m.b(F.silu(normalized * m.spread(m.gain)))


@case(["", ""], ["norm, clamp_min, div, mul, silu"])
def rms_norm_by_normalize(m, x):
    return m.b(F.silu(F.normalize(m.a(x), dim=1) * m.spread(m.gain)))


@case(["", ""], ["pow, mean, add, rsqrt, mul"])
def rms_norm_by_hand(m, x):
    y = m.a(x)
    return m.b(y * (y.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt())


@case(["", ""], ["pow, mean, add, rsqrt, mul, silu"])
def rms_norm_between_permutations(m, x):
    y = F.rms_norm(m.a(x).movedim(1, -1), (8,), m.gain, 1e-6)
    return m.a(F.silu(y.movedim(-1, 1)))


@case(["", ""], ["layer norm, gelu"])
def layer_norm_between_permutations(m, x):
    y = F.layer_norm(m.a(x).movedim(1, -1), (8,), m.gain, m.shift)
    return m.a(F.gelu(y.movedim(-1, 1)))


@case(["relu cat", "cat", ""])
def concatenated(m, x):
    return m.wide(torch.cat([m.a(x).relu(), m.b(x)], 1))


@case(["cat", ""], ["cat"])
def concatenated_with_itself(m, x):
    y = m.a(x)
    return m.wide(torch.cat([y, y], 1))


@case(["cat", "cat"], ranks=[2])
def heads_of_a_detector(m, x):
    return torch.cat([m.a(x).flatten(2), m.valid(x).flatten(2)], 2)


@case(["padding"])
def causal_padding(m, x):
    return m.valid(F.pad(x, (1, 1) * (m.rank - 1) + (2, 0)))


@case([""], ["constant_pad_nd"])
def padding_that_is_not_zero(m, x):
    return m.valid(F.pad(x, (1, 1), value=1))


@case(["relu cat", "padding", "relu cat", "padding add"], ["cat", "cat"], ranks=[3])
def cached_frames(m, x):
    def causal(y, cache):
        return m.valid(F.pad(torch.cat([cache, y], 2), (1, 1, 1, 1))), y[:, :, -2:].clone()

    first, cache = causal(m.b(x).relu(), x[:, :, :2])
    return first + causal(m.b(first).relu(), cache)[0]


@case(["upsampling relu"])
def upsampled(m, x):
    return m.a(F.interpolate(x, scale_factor=2)).relu()


@case(["upsampling"], ranks=[2])
def upsampled_to_a_size(m, x):
    return m.valid(F.interpolate(x, (x.shape[2] * 3, x.shape[3]), mode="nearest-exact"))


@case([""], ["interpolate"], ranks=[2])
def upsampled_bilinearly(m, x):
    return m.a(F.interpolate(x, scale_factor=2, mode="bilinear"))


@case(["", "upsampling cat relu"])
def upsampled_and_concatenated(m, x):
    skip = m.up(x)
    return m.wide(torch.cat([F.interpolate(x, scale_factor=2), skip], 1)).relu()


@case(["", ""], ["max pool, relu"], ranks=[2, 3])
def pooled(m, x):
    pool = F.max_pool2d if m.rank == 2 else F.max_pool3d
    return m.b(pool(m.a(x), 3, 2, 1, ceil_mode=True).relu())


@case(["silu moments", "sigmoid", ""], ["mul"])
def squeeze_and_excitation(m, x):
    y = F.silu(m.a(x))
    return m.a(y * m.b(y.mean(m.pixels, keepdim=True)).sigmoid())


@case(["shortcut", "add relu"])
def shortcut(m, x):
    return (m.a(x) + m.b(x)).relu()


@case([""], ["copy"])
def returned_twice(m, x):
    y = m.a(x)
    return y, y.clone(), y[:, 2:]


@pytest.mark.parametrize("name", CASES)
def test_what_is_taken_and_what_is_left(name):
    wiring, rank, taken, passes = CASES[name]
    sizes = [(2, 8, 4, 6, 5), (3, 8, 5, 7, 9)]
    fused = checked(Layers(wiring, rank).eval(), [size[: rank + 2] for size in sizes])
    assert steps(fused) == taken
    small = 2 * 8 * 4 * 4  # four tensors of one value for each image and channel
    assert [one.what for one in fused.report.unfused if one.bytes > small] == passes


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_heads_write_their_parts_of_a_contiguous_result(arch):
    model, x = Layers(heads_of_a_detector, 2).eval(), integers(2, 8, 9, 7)
    for parameter in model.parameters():
        parameter.data = integers(*parameter.shape)
    expected, x = model(x), x.contiguous(memory_format=torch.channels_last)
    with few_sms(None, arch=arch) as device, cc.trace() as ran:
        found = fuse(model.to(device), x.to(device))(x.to(device))
    assert torch.equal(found.cpu(), expected)
    assert (len(ran.launches), found.is_contiguous()) == (2, True)


def test_results_share_memory_as_the_originals_do():
    fused = checked(Layers(returned_twice, 2).eval())
    y, clone, view = fused(torch.randn(2, 8, 4, 6))
    y.zero_()
    assert not view.any()
    assert clone.all()


def test_a_rounding_that_the_model_asks_for_is_kept():
    model, x = Layers(lambda m, x: m.a(x).bfloat16().float() * 3, 2).eval(), torch.randn(2, 8, 6, 5)
    result = fuse(model, x)(x) / 3
    torch.testing.assert_close(result, result.bfloat16().float())


@pytest.mark.parametrize("make", [partial(torch.cumsum, dim=2), lambda y: y.sort().values])
def test_a_clone_of_a_result_that_pytorch_computes_is_its_own(make):
    model = Layers(lambda m, x: (y := make(m.a(x)), y.clone(), y * 1), 2).eval()
    first, *others = checked(model)(torch.randn(2, 8, 6, 5))
    assert len({t.untyped_storage().data_ptr() for t in (first, *others)}) == 3


@pytest.mark.parametrize(
    "resize",
    [
        partial(F.interpolate, scale_factor=0.5),
        partial(F.interpolate, scale_factor=2.0, recompute_scale_factor=True),
        lambda x: x[:, :, : int(x.shape[2] * 0.75)],
        lambda x: F.pad(x, (0, 2 ** math.ceil(math.log2(x.shape[3])) - x.shape[3])),
        lambda x: torch.cat([torch.empty(0), x], 1),
        lambda x: torch.cat([x[:, :4], x[:, 4:2], x[:, 2:]], 1)[:, 1:9],
    ],
)
def test_odd_sizes_and_parts(resize):
    assert steps(checked(Layers(lambda m, x: m.a(resize(m.b(x))).relu(), 2).eval()))[1].endswith(
        "relu"
    )


def test_a_weight_that_is_standardized_is_computed_once():
    def wiring(m, x):
        flat = F.batch_norm(m.a.weight.reshape(1, 8, -1) * 2, None, None, training=True)
        return F.conv2d(x, flat.reshape_as(m.a.weight))

    assert not left(checked(Layers(wiring, 2).eval()))


def test_a_graph_that_cannot_be_rewritten_still_runs(monkeypatch):
    monkeypatch.setattr(norms, "decompose", None)
    with pytest.warns(
        cc.FallbackWarning, match="runs unfused, since rewriting it raised TypeError"
    ):
        assert not steps(checked(Layers(gate, 2).eval()))
