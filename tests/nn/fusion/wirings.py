"""Forwards for `Net` that invite a wrong rewrite, with the steps that each convolution takes."""

import torch
from torch.nn import functional as F

CASES = {}


def case(*steps):
    def register(wiring):
        CASES[wiring.__name__] = wiring, list(steps)
        return wiring

    return register


@case("batch norm add relu")
def residual_first(m, x):
    return torch.relu(torch.add(x, m.bn(m.a(x))))


@case("batch norm shortcut", "batch norm add relu")
def downsample(m, x):
    out = m.bn(m.a(x))
    out += m.other_bn(m.b(x))
    return F.relu(out, True)


@case("batch norm relu", "batch norm")
def convolution_used_twice(m, x):
    return m.other_bn(m.a(F.relu(m.bn(m.a(x)))))


@case("batch norm batch norm relu")
def two_batch_norms(m, x):
    return m.other_bn(m.bn(m.a(x))).relu()


@case("batch norm relu")
def second_user(m, x):
    y = m.a(x)
    return m.bn(y).relu(), y


@case("batch norm relu")
def view_taken_before_in_place_activation(m, x):
    y = m.bn(m.a(x))
    row = y[:, :, 0]
    y.relu_()
    return row


@case("batch norm add")
def added_to_itself(m, x):
    y = m.bn(m.a(x))
    return y + y


@case("batch norm add relu")
def alpha(m, x):
    return torch.add(x, m.bn(m.a(x)), alpha=2).relu()


@case("batch norm add relu")
def broadcast(m, x):
    return (m.bn(m.a(x)) + x.mean(1, keepdim=True)).relu()


@case("bias relu")
def added_number(m, x):
    return (m.a(x) + 3).relu()


@case("")
def promoted(m, x):
    return m.a(x) + x.double()


@case("sub relu")
def subtracted(m, x):
    return (x - m.a(x)).relu()


@case("add batch norm")
def batch_norm_after_add(m, x):
    return m.bn(m.a(x) + x)


@case("add add")
def two_adds(m, x):
    return m.a(x) + x + x.sin()


@case("relu add batch norm")
def add_after_activation(m, x):
    return m.bn(m.a(x).relu() + x)


@case("gelu")
def tanh_gelu(m, x):
    return F.gelu(m.a(x), approximate="tanh")


@case("hardtanh")
def other_hardtanh(m, x):
    return F.hardtanh(m.a(x), 0, 1)


@case("batch norm add relu")
def dropout_in_eval(m, x):
    return (F.dropout(m.bn(m.a(x)), 0.5, m.training) + x).relu()


@case("moments")
def batch_statistics(m, x):
    return F.batch_norm(m.a(x), None, None, training=True)


@case("batch norm add")
def input_changed_before_the_add(m, x):
    y = m.bn(m.a(x))
    x.mul_(2)
    return y + x


@case("batch norm")
def input_changed_through_a_view(m, x):
    x = x + 1
    y = m.a(x)
    x[:, :2] = 0
    return m.bn(y)


@case("batch norm")
def input_changed_by_positional_inplace(m, x):
    y = m.a(x)
    F.leaky_relu(x.transpose(2, 3), 0.5, True)
    return m.bn(y)


@case("batch norm")
def input_changed_by_out(m, x):
    y = m.a(x)
    torch.sin(x, out=x)
    return m.bn(y)


@case("add relu")
def residual_changed_before_the_activation(m, x):
    shortcut = x.cos()
    y = m.a(x) + shortcut
    shortcut.zero_()
    return y.relu(), shortcut


@case("batch norm add relu")
def accumulated_into_the_input(m, x):
    x += m.bn(m.a(x))
    return x.relu()


@case("add")
def accumulated_into_a_viewed_tensor(m, x):
    shortcut = x.cos()
    view = shortcut[:, :4]
    shortcut += m.a(x)
    return view


@case("add relu")
def accumulated_into_a_dead_tensor(m, x):
    shortcut = x.cos()
    shortcut += m.a(shortcut)
    return shortcut.relu()


@case("batch norm")
def written_through_a_reshape(m, x):
    y = m.bn(m.a(x))
    y.reshape(y.shape[0], -1).mul_(3)
    return y.mean((2, 3))


@case("bias")
def written_through_contiguous(m, x):
    y = m.a(x)
    y.contiguous().add_(1)
    return y.sum((2, 3))


@case("batch norm relu", "")
def sizes_in_arithmetic(m, x):
    n, _, h, w = x.shape
    y = F.interpolate(m.bn(m.a(x)).relu(), size=(2 * h, w + 1))
    return m.b(y).flatten(2).reshape(n, 2, -1) / (h * w) + torch.ones((n, 1, 1), device=x.device)


@case("relu", "")
def split_and_joined(m, x):
    left, right = m.a(x).relu().chunk(2, dim=1)
    return m.b(torch.cat([right, left], 1))


@case("batch norm sin mul")
def fresh_buffer_on_each_call(m, x):
    total = torch.zeros(1, 8, 1, 1)
    total += x.mean((0, 2, 3), keepdim=True)
    return m.bn(m.a(x)).sin() * total


@case("batch norm")
def random_weight(m, x):
    return m.bn(F.conv2d(x, m.b.weight + torch.randn(8, 8, 1, 1)))


@case("batch norm")
def weight_made_from_the_input(m, x):
    weight = m.b.weight.clone()
    weight.view(-1).mul_(x.mean())
    return m.bn(F.conv2d(x, weight))


@case("scale bias relu")
def layer_scale(m, x):
    return (m.bn.weight.view(8, 1, 1) * m.a(x) + m.bn.bias.view(1, 8, 1, 1)).relu()


@case("mul")
def scale_along_the_width(m, x):
    return m.a(F.adaptive_avg_pool2d(x, 8)) * m.bn.weight


@case("batch norm relu", "batch norm mul")
def both_operands_of_a_product(m, x):
    return m.bn(m.a(x)) * m.other_bn(m.b(x)).relu()
