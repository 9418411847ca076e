"""Judging one call of a user's op, and its gradients, against PyTorch's function in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from cutlass_conv.nn.preserving import clone_strided
from cutlass_conv.ops.operator import DTYPES, uses_tf32
from cutlass_conv.ops.subclasses import Function
from cutlass_conv.problem import DType
from cutlass_conv.tools.check.exactness import RESULTS
from cutlass_conv.tools.comparing.accuracy import relative_error, tolerance

_OPERANDS = ("input", "weight", "bias")


class Verdict(NamedTuple):
    result: str  # one of `RESULTS`
    error: float
    torch_error: float
    tolerance: float
    fault: str | None = None  # why there is no error to measure


def judged(
    op: Function, function: Function, args: tuple, record: Callable[[Verdict], None]
) -> Tensor:
    """`op(*args)`, checked. A wrong result is replaced by PyTorch's, to spare later layers."""
    input, weight, bias, *settings = args
    return _Judged.apply(_Trial(op, function, tuple(settings), record), input, weight, bias)


class _Judged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trial: _Trial, *operands: Tensor | None) -> Tensor:
        ctx.trial = trial
        # Under checkpointing, the outer hooks would drop what these graphs save.
        with _disable_current_modes(), torch.autograd.graph.saved_tensors_hooks(_kept, _kept):
            return trial.forward(operands, ctx.needs_input_grad[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        with _disable_current_modes():
            return None, *ctx.trial.backward(grads[0])


def _kept(tensor: Tensor) -> Tensor:
    return tensor.detach()


class _Run(NamedTuple):
    output: Any
    operands: list[Any]

    def gradients(self, grad: Tensor) -> list[Any]:
        found: list[Any] = [None] * len(self.operands)
        wanted = [i for i, t in enumerate(self.operands) if t is not None and t.requires_grad]
        if self.output.requires_grad:
            leaves, seed = [self.operands[i] for i in wanted], grad.to(self.output.dtype)
            grads = torch.autograd.grad(
                self.output, leaves, seed, retain_graph=True, allow_unused=True
            )
            for i, one in zip(wanted, grads, strict=True):
                found[i] = one
        return found


class _Trial:
    def __init__(
        self, op: Function, function: Function, settings: tuple, record: Callable[[Verdict], None]
    ) -> None:
        self.op, self.function, self.settings, self.record = op, function, settings, record
        self.has_gradients = torch.is_grad_enabled()  # an op for inference may not support them

    def forward(self, operands: Sequence[Tensor | None], needs_grad: Sequence[bool]) -> Tensor:
        def run(function: Function, change: Callable[[Tensor], Tensor]) -> _Run:
            pairs = zip(operands, needs_grad, strict=True)
            leaves = [
                t if t is None else change(t).requires_grad_(needs and self.has_gradients)
                for t, needs in pairs
            ]
            with torch.set_grad_enabled(self.has_gradients):
                return _Run(function(*leaves, *self.settings), leaves)

        # Inside `intercept`, the references would otherwise run on our kernels.
        with torch._C.DisableTorchFunction():
            self.theirs = run(self.function, clone_strided)
            self.exact = run(self.function, lambda t: clone_strided(t).double())
            self.squares = run(self.function, lambda t: t.detach().double().square())
        self.found = run(self.op, clone_strided)
        for name, given, left in zip(_OPERANDS, operands, self.found.operands, strict=True):
            if given is not None and not torch.allclose(given, left, 0, 0, equal_nan=True):
                self.record(Verdict("output", math.inf, 0.0, 0.0, f"overwrites its {name}"))
        input, weight = self.theirs.operands[:2]
        unstrided = input if "transpose" in self.function.__name__ else self.theirs.output
        self.macs = unstrided.numel() * weight.shape[1:].numel()
        runs = self.found, self.theirs, self.exact, self.squares
        return self._judge("output", *(one.output for one in runs)).detach().clone()

    def backward(self, grad: Tensor) -> list[Tensor | None]:
        theirs = self.theirs.gradients(grad)
        if not isinstance(self.found.output, Tensor) or self.found.output.shape != grad.shape:
            return theirs  # the output has been failed for that
        others = self.exact.gradients(grad), self.squares.gradients(grad.double().square())
        rows = zip(RESULTS[1:], self.found.gradients(grad), theirs, *others, strict=True)
        return [None if row[2] is None else self._judge(*row) for row in rows]

    def _judge(
        self, name: str, found: Any, theirs: Tensor, exact: Tensor, squares: Tensor
    ) -> Tensor:
        theirs, exact, squares = theirs.detach(), exact.detach(), squares.detach()
        if fault := _fault(found, theirs):
            self.record(Verdict(name, math.inf, 0.0, 0.0, fault))
            return theirs
        if not theirs.numel():
            return found
        dtype = DTYPES[self.theirs.output.dtype]
        if dtype is DType.F32 and theirs.is_cuda and uses_tf32():
            dtype = DType.TF32
        terms = self.theirs.output.numel() if name == "grad_bias" else self.macs
        error, torch_error = (relative_error(t.detach(), exact, squares) for t in (found, theirs))
        limit = tolerance(torch_error, dtype, terms / theirs.numel())
        self.record(Verdict(name, error, torch_error, limit))
        return found if error <= limit else theirs


def _fault(found: object, theirs: Tensor) -> str | None:
    if not isinstance(found, Tensor):
        return f"gives {type(found).__name__} in place of a tensor"
    # An op need not know of autocast.
    is_cast = torch.is_autocast_enabled(theirs.device.type) and found.is_floating_point()
    has_dtype = is_cast or found.dtype is theirs.dtype
    if has_dtype and (found.shape, found.device) == (theirs.shape, theirs.device):
        return None
    ours, wanted = (f"{t.dtype} {list(t.shape)} on {t.device}" for t in (found, theirs))
    return f"gives {ours}, where PyTorch gives {wanted}"
