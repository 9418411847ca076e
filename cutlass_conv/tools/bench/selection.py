"""What a run covers."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cutlass_conv.problem import DType, Pass
from cutlass_conv.tools.bench.networks import DECODERS, NETWORKS, Decoder, Network

# Each is a module of this package with `cases(selection) -> Iterable[Case]`, and that is all that
# a new suite needs. They run in this order, so a time budget is spent on the targets first.
SUITES = ("layers", "inference", "decoders", "fused", "training", "precision")
PASSES = tuple(kind.value for kind in Pass)
LAYOUTS = ("nhwc", "nchw")
MODES = ("kernel", "eager", "graph")
DTYPES = {"fp16": DType.F16, "bf16": DType.BF16, "tf32": DType.TF32, "fp32": DType.F32}
# Of an eight-minute run, the rest goes to startup, the case that is running, and plots.
QUICK_MINUTES = 7


@dataclass(frozen=True)
class Selection:
    suites: tuple[str, ...] = SUITES
    networks: tuple[Network, ...] = tuple(NETWORKS.values())
    passes: tuple[str, ...] = PASSES
    batches: tuple[int, ...] = (128, 1)
    layouts: tuple[str, ...] = LAYOUTS
    modes: tuple[str, ...] = MODES
    dtype: str = "fp16"
    compiled: tuple[str, ...] = ("inference", "decoders", "training")  # that torch.compile enters
    rounds: int = 9
    seconds: float = math.inf
    # The input and weight of the precision suite, whose baseline would need 30 GB at batch 128.
    rounded_shapes: tuple[tuple[int, ...], ...] = ((32, 64, 28, 28), (128, 64, 3, 3))
    decoders: tuple[Decoder, ...] = tuple(DECODERS.values())


def select(
    *,
    quick: bool = False,
    suites: Sequence[str] | None = None,
    networks: Sequence[str] | None = None,
    passes: Sequence[str] | None = None,
    batches: Sequence[int] | None = None,
    layouts: Sequence[str] | None = None,
    modes: Sequence[str] | None = None,
    dtype: str = "fp16",
    compile: bool | None = None,
    rounds: int = 9,
    minutes: float | None = None,
) -> Selection:
    """The selection for the command's options. `quick` changes only their defaults."""
    usual = _QUICK if quick else Selection()
    for name, values in (("batch", batches or ()), ("rounds", [rounds]), ("minutes", [minutes])):
        for value in values:
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, got {value}")
    dtype = next((name for name, known in DTYPES.items() if known.value == dtype), dtype)
    names = _among("network", networks, NETWORKS | DECODERS)
    return Selection(
        _among("suite", suites, SUITES) or usual.suites,
        tuple(NETWORKS[name] for name in names if name in NETWORKS) if names else usual.networks,
        _among("pass", passes, PASSES) or usual.passes,
        tuple(dict.fromkeys(batches or usual.batches)),
        _among("layout", layouts, LAYOUTS) or usual.layouts,
        _among("mode", modes, MODES) or usual.modes,
        _among("dtype", [dtype], DTYPES)[0],
        usual.compiled if compile is None else SUITES if compile else (),
        rounds,
        usual.seconds if minutes is None else 60 * minutes,
        decoders=tuple(DECODERS[name] for name in names if name in DECODERS)
        if names
        else usual.decoders,
    )


def _among(what: str, names: Sequence[str] | None, known: Collection[str]) -> tuple[str, ...]:
    """The chosen names, checked. Each of `names` may be a comma-separated list."""
    chosen = [name.strip() for listed in names or () for name in listed.split(",")]
    for name in chosen:
        if name not in known:
            raise ValueError(f"unknown {what} {name!r}: choose from {', '.join(known)}")
    return tuple(dict.fromkeys(chosen))


_QUICK = Selection(
    suites=tuple(suite for suite in SUITES if suite not in ("decoders", "precision")),
    networks=(NETWORKS["resnet50"],),
    batches=(128,),
    layouts=("nhwc",),
    compiled=("inference",),
    seconds=60 * QUICK_MINUTES,
)
