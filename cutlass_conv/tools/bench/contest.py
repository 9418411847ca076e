"""A benchmark case, and its contest: the operands and the implementations to time on them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from cutlass_conv.generator.spec import KernelSpec
from cutlass_conv.problem import DType
from cutlass_conv.tools.bench.results import Label
from cutlass_conv.tools.bench.timing import Call, Operands

STORAGE = {
    DType.F16: torch.float16,
    DType.BF16: torch.bfloat16,
    DType.TF32: torch.float32,
    DType.F32: torch.float32,
}
FORMATS = {"nhwc": torch.channels_last, "nchw": torch.contiguous_format}


class Contest(ABC):
    """A case's tensors and calls. Its values are seeded, so that it can be staged again."""

    operands: Operands
    # Whether to copy the operands until they overflow the cache. If not, there are two sets.
    is_rotated = True

    @abstractmethod
    def call(self, contestant: str) -> Call:
        """The contestant's function of the operands, which must not modify them."""

    @abstractmethod
    def reference(self) -> Tensor:
        """The result in float64."""

    @abstractmethod
    def error(self, found: Tensor, exact: Tensor) -> float: ...

    @abstractmethod
    def limit(self, is_ours: bool, errors: Mapping[str, float]) -> float:
        """The largest acceptable error, given the errors of all the contestants that ran."""

    def objection(self, contestant: str) -> str | None:
        """A reason to reject a contestant although its result is right, or None."""
        return None


@dataclass(frozen=True)
class Case(ABC):
    """One benchmark case. It allocates nothing until `stage` builds its contest."""

    label: Label
    contestants: tuple[str, ...]

    @abstractmethod
    def stage(self, device: torch.device) -> Contest: ...

    @abstractmethod
    def fake_run(self) -> None:
        """Call our operators on meta tensors, so that their kernels can be built up front."""

    def other_kernels(self) -> Iterable[KernelSpec]:
        """Those that meta tensors cannot show, such as what depends on autocast."""
        return ()

    def obstacle(self) -> str | None:
        """Why the case cannot run on this machine, or None."""
        return None

    def setup_seconds(self, contestant: str) -> float:
        """The estimated seconds of long setup that cannot be interrupted, such as compiling."""
        return 0.0


@contextmanager
def cudnn_settings(**settings: bool) -> Iterator[None]:
    """Change only the named settings. `torch.backends.cudnn.flags` would reset the others."""
    before = {name: getattr(torch.backends.cudnn, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(torch.backends.cudnn, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(torch.backends.cudnn, name, value)


def normal(*shape: int, seed: int, device: torch.device) -> Tensor:
    """Random values from a private generator: a failed capture can break the GPU's default one."""
    if device.type == "meta":
        return torch.empty(shape, device=device)
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device)
