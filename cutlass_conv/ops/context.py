"""The blocks that change or watch what calls do: `simulate`, `strict` and `trace`.

They hold for the whole process, since CUDA runs a backward pass on a thread of its own.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from cutlass_conv.devices.base import Device, Dim3
from cutlass_conv.errors import FallbackWarning, UnsupportedError
from cutlass_conv.generator.arch import get_arch
from cutlass_conv.generator.processes import fork_safe_lock
from cutlass_conv.planning.plan import Copy
from cutlass_conv.planning.request import Options

if TYPE_CHECKING:
    from cutlass_conv.devices.simulator import Simulator

NO_DEVICE = (
    "CPU tensors run on PyTorch: move them to a GPU, or run inside cutlass_conv.simulate('sm_80')"
)
# The target of a call whose fallback has been noted already. It goes through its operator all the
# same, so that FLOP counters and our tools see one convolution, and not PyTorch's many steps.
ON_PYTORCH = "PyTorch"


@dataclass(frozen=True, eq=False)
class Binding:
    """A device, and where its current stream comes from."""

    device: Device
    stream: Callable[[], int]


@dataclass(frozen=True, slots=True)
class LaunchRecord:
    kernel: str
    grid: Dim3
    ptx: Path
    modelled_seconds: float = 0.0

    @property
    def source(self) -> str:
        """The C++ that was compiled, with any epilogue."""
        return self.ptx.with_suffix(".cu").read_text()


@dataclass(eq=False)
class Trace:
    """What ran inside a `trace` block. A fallback is listed as its reason."""

    launches: list[LaunchRecord] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)


class _State:
    """Plain attributes, which are cheap to read and which torch.compile can guard on."""

    def __init__(self) -> None:
        self.target = ""
        self.strict = False
        self.traces: tuple[Trace, ...] = ()
        self.options: Options | None = None
        self.op_observer: Callable[..., Any] | None = None


state = _State()
counting: list[None] = []  # an item for each open `counting_convolutions`, on any thread
_thread = threading.local()
_lock = fork_safe_lock()
_open: dict[str, dict[object, Any]] = {name: {} for name in vars(state)}
# Operators cannot take objects, so they name a binding. That is how backward finds forward's.
_bindings: dict[str | int, Binding] = {}
_warned: set[str] = set()


@contextmanager
def _block(name: str, value: object) -> Iterator[None]:
    """Blocks on different threads may end in any order, so the state is made from those open."""

    def refresh() -> None:
        values = tuple(_open[name].values())
        latest = values[-1] if values else getattr(_State(), name)
        setattr(state, name, values if name == "traces" else latest)

    token = object()
    with _lock:
        _open[name][token] = value
        refresh()
    try:
        yield
    finally:
        with _lock:
            del _open[name][token]
            refresh()


def current_target() -> str:
    """The name of the binding for CPU tensors: this thread's own, else any thread's, else ""."""
    return state.target and (getattr(_thread, "target", "") or state.target)


@contextmanager
def _targeting(target: str) -> Iterator[None]:
    outer, _thread.target = getattr(_thread, "target", ""), target
    try:
        with _block("target", target):
            yield
    finally:
        _thread.target = outer


def bind(device: Device, stream: Callable[[], int] = int) -> AbstractContextManager[None]:
    """Send CPU tensors to any device: the switch behind `simulate`."""
    target = f"{device.info.name} at {id(device):x} on {id(stream):x}"
    _bindings.setdefault(target, Binding(device, stream))
    return _targeting(target)


@contextmanager
def simulate(
    arch: str = "sm_80", *, sm_count: int | None = None, shuffle: int | None = None
) -> Iterator[Simulator]:
    """Run CPU tensors on the kernels compiled for `arch`, in the PTX simulator.

    `sm_count` overrides the number of SMs, and `shuffle` seeds a random order of warps.

    >>> with simulate("sm_80") as simulator:  # doctest: +SKIP
    ...     y = conv2d(x, weight)
    >>> simulator.counters.tensor_macs  # doctest: +SKIP
    """
    from cutlass_conv.devices.simulator import Simulator

    chosen = get_arch(arch)
    if sm_count is not None and sm_count < 1:
        raise ValueError(f"sm_count must be at least 1, got {sm_count}")
    target = f"{chosen.name} sm_count={sm_count} shuffle={shuffle}"
    with _lock:
        if target not in _bindings:
            _bindings[target] = Binding(Simulator(chosen, sm_count=sm_count, shuffle=shuffle), int)
    simulator = _bindings[target].device
    assert isinstance(simulator, Simulator)
    with _targeting(target):
        yield simulator


def strict() -> AbstractContextManager[None]:
    """Raise `UnsupportedError`, with the reason, wherever PyTorch would otherwise do the work."""
    return _block("strict", True)


@contextmanager
def trace() -> Iterator[Trace]:
    """Record launches, copies and fallbacks.

    >>> with trace() as t:  # doctest: +SKIP
    ...     model(x)
    >>> [launch.kernel for launch in t.launches]  # doctest: +SKIP
    """
    record = Trace()
    with _block("traces", record):
        yield record


@contextmanager
def dry_run() -> Iterator[None]:
    """For tensors with no values: calls on the CPU reach the operators too, and none is refused."""
    with _block("strict", False), _targeting(current_target() or "no device"):
        yield


def override(options: Options) -> AbstractContextManager[None]:
    """Plan with pinned kernels, a size limit or fewer SMs. The last holds in inner blocks too."""
    if state.options is not None and options.sm_count is None:
        options = replace(options, sm_count=state.options.sm_count)
    return _block("options", options)


def observe_ops(observer: Callable[..., Any]) -> AbstractContextManager[None]:
    """Layers that have a user's op call `observer(op, PyTorch's function, args)` in its place."""
    return _block("op_observer", observer)


@contextmanager
def counting_convolutions() -> Iterator[Callable[[], int]]:
    """Yields what says how many this thread has asked of us in the block, whatever ran them."""
    before = getattr(_thread, "convolutions", 0)
    counting.append(None)
    try:
        yield lambda: getattr(_thread, "convolutions", 0) - before
    finally:
        counting.pop()


def note_convolution() -> None:
    """Warm calls skip it unless `counting`."""
    if not torch.compiler.is_compiling():
        _thread.convolutions = getattr(_thread, "convolutions", 0) + 1


@contextmanager
def on_pytorch() -> Iterator[None]:
    """This thread's fused models run on PyTorch, quietly, so that checking one needs no kernel."""
    outer, _thread.is_on_pytorch = is_on_pytorch(), True
    try:
        with _block("strict", False):
            yield
    finally:
        _thread.is_on_pytorch = outer


def is_on_pytorch() -> bool:
    return getattr(_thread, "is_on_pytorch", False)


def pin_stack() -> tuple[str, ...]:
    """The pins of the modules that this thread is inside, outermost first. The last one holds."""
    return getattr(_thread, "pins", ())


def push_pins(names: str) -> None:
    """Until `pop_pins`, this thread's calls use these comma-separated kernels where they can."""
    _thread.pins = (*pin_stack(), names)


def pop_pins() -> None:
    _thread.pins = pin_stack()[:-1]


def with_pins(target: str) -> str:
    """Pins ride on the target, so that they reach the backward pass and compiled graphs."""
    pins = getattr(_thread, "pins", ())
    return f"{target}|{pins[-1]}" if pins else target


def pins_of(target: str) -> frozenset[str]:
    return frozenset(filter(None, target.partition("|")[2].split(",")))


def binding_for(tensor: torch.Tensor, target: str = "") -> Binding | None:
    """What runs kernels on this tensor. Nothing does on a CPU tensor outside `simulate`."""
    if target == ON_PYTORCH:
        return None
    if not tensor.is_cuda:
        return (
            _bindings.get(target.partition("|")[0] or current_target()) if tensor.is_cpu else None
        )
    index = tensor.get_device()
    return _bindings.get(index) or _gpu_binding(index)


def _gpu_binding(index: int) -> Binding:
    from cutlass_conv.devices.cuda import CudaDevice

    # The public `current_stream` builds an object on each call, which costs microseconds.
    raw_stream = torch._C._cuda_getCurrentRawStream
    with _lock:
        if index not in _bindings:
            _bindings[index] = Binding(CudaDevice(index), lambda: raw_stream(index))
    return _bindings[index]


def note_fallback(reason: str, warn: bool) -> None:
    """To be called before PyTorch does any work that was asked of us."""
    if state.strict:
        raise UnsupportedError(reason)
    for record in state.traces:
        record.fallbacks.append(reason)
    if warn and not torch.compiler.is_compiling() and reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"cutlass_conv falls back to PyTorch: {reason}", FallbackWarning, 2)
