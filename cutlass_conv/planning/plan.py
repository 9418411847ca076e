"""A plan, and the draft that kernel families add their launches to."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from cutlass_conv.devices.base import Access, Buffer, DeviceInfo, Dim3, TensorMap
from cutlass_conv.generator.spec import KernelSpec
from cutlass_conv.planning.cost import Work
from cutlass_conv.planning.request import Request, Task
from cutlass_conv.planning.views import View, packed_strides
from cutlass_conv.problem import DType, round_up
from cutlass_conv.values import derived, value

_WORKSPACE_ALIGNMENT = 256
# A value for each field of a kernel's parameter struct: see `dispatch/parameters.py`.
Fields = Mapping[str, Any]
# A launch's work, or what counts it on demand: a route that is already chosen needs none to run.
Counted = Work | Callable[[], Work]


class SharedFields(dict[str, Any]):
    """Arguments that the plans of many image sizes have in common, and that are bound once."""

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


def last_resort() -> float:
    """The `estimate` of a route that is only for when the others of its family cannot be had."""
    return sys.float_info.max


class Declined(Exception):
    """Raised by a route that finds, part of the way, that it cannot do its task."""


@value
class Mapped(Buffer):
    """An argument that stands for the 128 bytes of a tensor map, where a `Buffer` is a pointer."""

    tensor_map: TensorMap


@value
class Step:
    """One launch, before anything is compiled."""

    kernel: KernelSpec
    arguments: Fields = field(compare=False)
    grid: Dim3
    shared_bytes: int
    counted: Counted = field(compare=False, repr=False)
    buffers: tuple[Buffer, ...]
    cluster: Dim3 = (1, 1, 1)

    @derived
    def work(self) -> Work:
        return self.counted if isinstance(self.counted, Work) else self.counted()

    def __getstate__(self) -> dict[str, Any]:
        """An explanation holds steps, and a function could not be pickled with it."""
        return {**vars(self), "counted": self.work}


@dataclass(frozen=True)
class Copy:
    """An operand that is copied on its way to or from a kernel."""

    operand: str
    reason: str  # "layout", "padding", "alignment", "grouping", "scaling" or "quantization"
    bytes: int


@value
class Stage:
    """The launches of one task."""

    name: str  # "fprop", "dgrad", "wgrad", "bias", "copy", "pointwise" or "moments"
    kernel: KernelSpec | None  # the one that does the arithmetic; none if a tensor is empty
    steps: tuple[Step, ...]
    copies: tuple[Copy, ...]
    is_tuned: bool = False  # a measurement chose the kernel, and not the cost model


@value
class Plan:
    """All that a call launches. The workspace is the slot after the request's own."""

    stages: tuple[Stage, ...]
    workspace_bytes: int
    cudnn_won: bool = False  # in tuning, so these launches run only under `strict`

    @derived
    def steps(self) -> tuple[Step, ...]:
        return tuple([step for stage in self.stages for step in stage.steps])

    @property
    def copies(self) -> tuple[Copy, ...]:
        return tuple([made for stage in self.stages for made in stage.copies])

    @property
    def kernels(self) -> tuple[KernelSpec, ...]:
        return tuple(dict.fromkeys(step.kernel for step in self.steps))


@dataclass(frozen=True)
class Route(ABC):
    """One way to do a task. Each family offers its routes, and the cheapest is taken."""

    kernel: KernelSpec
    # Whether the cost model may choose it. If not, only a pin or a tuning record does.
    is_automatic: bool = field(default=True, kw_only=True)
    # Gives about the `rank` of its launches, copies aside. Of a family's routes that have one, only
    # the best is drafted, which is what makes a new size quick to plan.
    estimate: Callable[[], float] | None = field(default=None, kw_only=True, compare=False)
    does_arithmetic = True

    @property
    def settings(self) -> Mapping[str, int]:
        """What tells it from the kernel's other routes. Tuning records store these words."""
        return {}

    @property
    def name(self) -> str:
        return " ".join([self.kernel.name, *(f"{k}={int(v)}" for k, v in self.settings.items())])

    def resized(self, task: Any, info: DeviceInfo) -> Route | None:
        """This route for `task`, which is its own 2D task at another size of the same class.

        It must check again whatever its family offers routes by, if that depends on the size.
        With None, all the routes compete at the task's own size.
        """
        return None

    def may_lose(self, task: Any) -> bool:
        """Whether a later family could beat this one's best. If not, a size class asks none."""
        return True

    @abstractmethod
    def add(self, draft: Draft, task: Any) -> None: ...


@dataclass(frozen=True)
class Adapted(Route):
    """A route for a simpler task. `adapt(draft, task)` gives that, and adds the copies round it."""

    inner: Route
    adapt: Callable[[Draft, Any], AbstractContextManager[Any]]
    label: str = ""  # tells it from the inner route, where both are offered

    @property
    def settings(self) -> Mapping[str, int]:
        return {**self.inner.settings, **({self.label: 1} if self.label else {})}

    def resized(self, task: Task, info: DeviceInfo) -> Route | None:
        inner = self.inner.resized(task, info)
        return self if inner is self.inner else inner and replace(self, inner=inner)

    def may_lose(self, task: Task) -> bool:
        return self.inner.may_lose(task)

    def add(self, draft: Draft, task: Any) -> None:
        with self.adapt(draft, task) as simpler:
            self.inner.add(draft, simpler)


class Movement(Protocol):
    """The launches that staging needs, between any two views."""

    def add_copy(self, draft: Draft, source: View | None, target: View) -> None: ...

    def add_sum(
        self, draft: Draft, source: View, target: View, partitioned: bool = False
    ) -> None: ...


class Draft:
    """A plan in the making. Every route is tried on a fork of it.

    `prebuilt` names the kernels that exist, if no other can be compiled. `plan` adds the best
    launches for a task that a route needs done first.
    """

    def __init__(
        self,
        request: Request,
        info: DeviceInfo,
        movement: Movement,
        prebuilt: frozenset[str] | None = None,
        plan: Callable[[Draft, Any], None] | None = None,
    ) -> None:
        self.movement, self.prebuilt, self.plan = movement, prebuilt, plan
        self.info = info
        self.options = request.options
        self.steps: list[Step] = []
        self.copies: list[Copy] = []
        self.workspace_bytes = self._free = 0  # the peak, and where the next temporary goes
        # Copies of activations for later tasks to share, by the original and what was done to it.
        self.staged: dict[tuple, View] = {}
        # While a task's output is measured: all the slots, and how many each piece has filled.
        self.slots: View | None = None
        self.filled: dict[tuple[int, int], int] = {}
        # What wgrad has left for the bias gradient: partial sums, each with its part of that.
        self.bias_sums: list[tuple[View, View]] = []
        self._workspace = request.slots
        self._stages: list[Stage] = []
        fresh = () if request.is_in_place else request.tasks
        self._unwritten = [view for task in fresh for view in task.outputs]

    def fork(self) -> Draft:
        other = object.__new__(Draft)
        vars(other).update(
            {k: v.copy() if type(v) in (list, dict) else v for k, v in vars(self).items()}
        )
        return other

    def temporary(self, name: str, dtype: DType, shape: Sequence[int]) -> View:
        """A packed tensor in the workspace."""
        strides, offset = packed_strides(shape), self._free
        view = View(name, self._workspace, dtype.storage, tuple(shape), strides, offset)
        self._free = round_up(offset + view.span, _WORKSPACE_ALIGNMENT)
        self.workspace_bytes = max(self.workspace_bytes, self._free)
        self._unwritten.append(view)
        return view

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """The temporaries of this block give up their room when it ends."""
        free, staged = self._free, self.staged.copy()
        yield
        self._free, self.staged = free, staged

    def copy(self, source: View | None, target: View) -> None:
        """Copy `source` to the start of each axis of `target`. The rest, or all, gets zeros."""
        self.movement.add_copy(self, source, target)

    def sum(self, source: View, target: View, partitioned: bool = False) -> None:
        """Sum `source` over the leading axes that `target` lacks.

        If `partitioned`, `target` has a first axis more, and each index of it gets a part.
        """
        self.movement.add_sum(self, source, target, partitioned)

    def note_copy(self, view: View, reason: str) -> None:
        """An operand that is copied in parts is listed once."""
        size = view.count * view.dtype.size
        for i, earlier in enumerate(self.copies):
            if earlier.operand == view.name:
                self.copies[i] = replace(earlier, bytes=earlier.bytes + size)
                return
        self.copies.append(Copy(view.name, reason, size))

    def launch(
        self,
        kernel: KernelSpec,
        arguments: Fields,
        grid: int | Dim3,
        work: Counted,
        shared_bytes: int | None = None,
        cluster: int = 1,
    ) -> None:
        buffers = _buffers_in(arguments.values(), [])
        # The first launch to write any of a tensor declares all of it dead. The simulator then
        # poisons it, and an element that no launch writes shows in the result.
        for part in [buffer for buffer in buffers if buffer.access is not Access.READ]:
            for whole in self._unwritten:
                if part.slot == whole.slot and 0 <= part.offset - whole.offset < whole.span:
                    self._unwritten = [view for view in self._unwritten if view is not whole]
                    buffers.append(Buffer(whole.slot, whole.offset, whole.span, Access.WRITE))
        shared = kernel.shared_bytes if shared_bytes is None else shared_bytes
        blocks = (grid, 1, 1) if isinstance(grid, int) else grid
        step = Step(kernel, arguments, blocks, shared, work, tuple(buffers), (cluster, 1, 1))
        self.steps.append(step)

    def close_stage(self, name: str, route: Route, is_tuned: bool = False) -> None:
        kernel = None
        for step in self.steps if route.does_arithmetic else ():  # the route's own, or the last
            if (kernel := step.kernel).general == route.kernel:
                break
        self._stages.append(Stage(name, kernel, tuple(self.steps), tuple(self.copies), is_tuned))
        self.steps, self.copies = [], []

    def finish(self) -> Plan:
        return Plan(tuple(self._stages), self.workspace_bytes)


def _buffers_in(values: Iterable[Any], found: list[Buffer]) -> list[Buffer]:
    for item in values:
        if (kind := type(item)) is int:
            continue
        if kind is dict or kind is list:
            _buffers_in(item.values() if kind is dict else item, found)
        elif kind is Buffer or kind is Mapped:
            found.append(item)
    return found
