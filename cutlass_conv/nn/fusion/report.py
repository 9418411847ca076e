"""What `fuse` did, and what it had to leave."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from cutlass_conv.nn.conversion import layer_label


class Reason(Enum):
    """Why a module's forward stays Python code. The modules inside it are still fused."""

    HOOKS = "it has hooks, which see its input and output"
    STATE = "it, or a module inside it, keeps or changes something from call to call"
    VALUES = "its Python code depends on the values in a tensor, or on random numbers"
    SIZES = "its Python code depends on a size, dtype or device"
    OBJECTS = "it uses an object or a function that a graph cannot hold"
    MODES = "it switches autocast, gradients or TF32"
    FOREIGN = "it is scripted, compiled or patched, or has a fast path of its own"

    @property
    def can_be_replayed(self) -> bool:
        """Whether the same input sizes always make it launch the same kernels, and no more."""
        return self not in (Reason.HOOKS, Reason.STATE, Reason.VALUES)


@dataclass(frozen=True)
class Fusion:
    """One convolution, and the steps that its launch takes over."""

    layer: str
    steps: tuple[str, ...]  # "batch norm", "scale", "bias", "add", or an activation's name


@dataclass(frozen=True)
class Leftover:
    layer: str
    what: str
    why: str


@dataclass(frozen=True, repr=False)
class FusionReport:
    """Layers go by their names in the original model."""

    fused: tuple[Fusion, ...]
    unfused: tuple[Leftover, ...]
    kept: dict[str, Reason]

    def count(self, step: str) -> int:
        return sum(fusion.steps.count(step) for fusion in self.fused)

    def __str__(self) -> str:
        steps = dict.fromkeys(step for fusion in self.fused for step in fusion.steps)
        taken = ", ".join(f"{self.count(step)} {step}" for step in steps) or "nothing"
        lines = [f"Convolutions: {len(self.fused)}. Fused into them: {taken}."]
        if self.unfused:
            lines.append("Not fused:")
            lines += [f"  {layer_label(one.layer)}: {one.what}: {one.why}" for one in self.unfused]
        if self.kept:
            lines.append("Left as Python code, so nothing is fused across these:")
            lines += [f"  {layer_label(name)}: {why.value}" for name, why in self.kept.items()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return str(self)
