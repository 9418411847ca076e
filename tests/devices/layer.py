"""One layer and its exact results, for the tests of streams, threads and graphs."""

import torch

import cutlass_conv as cc

NAMES = ("output", "input gradient", "weight gradient", "bias gradient")


def operands(seed=0, device="cpu"):
    """Input, weight, bias and the output's gradient: NCHW, so that copies are launched too."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(2, 16, 7, 5), (24, 16, 3, 2), (24,), (2, 24, 7, 6)]
    return [torch.randint(-2, 3, shape, generator=generator).half().to(device) for shape in shapes]


def step(tensors, conv=None):
    """Forward and backward."""
    *leaves, gradient = tensors
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    output = (conv or cc.conv2d)(*leaves, padding=1)
    return output.detach(), *torch.autograd.grad(output, leaves, gradient)


def assert_exact(results, tensors):
    expected = step([tensor.cpu().double() for tensor in tensors], torch.nn.functional.conv2d)
    for name, got, wanted in zip(NAMES, results, expected, strict=True):
        assert torch.equal(got.cpu(), wanted.half()), name
