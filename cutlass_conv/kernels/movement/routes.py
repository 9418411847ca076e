"""Tasks with no multiplying in them: the bias gradient, copies, and passes over empty tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.kernels.movement.spec import CopySpec, ReduceSpec
from cutlass_conv.planning.bias import partitions_of
from cutlass_conv.planning.plan import Draft, Route
from cutlass_conv.planning.request import AnyTask, BiasGradient, LayoutCopy, Task
from cutlass_conv.planning.views import View


def routes(task: AnyTask, info: DeviceInfo, names: Collection[str]) -> Iterator[Route]:
    if isinstance(task, LayoutCopy) or is_empty(task):
        yield CopyRoute(CopySpec(task.output.dtype.size))
    elif isinstance(task, BiasGradient) and task.arithmetic is None:
        yield BiasRoute(ReduceSpec(task.source.dtype, task.source.dtype.accumulator))


def is_empty(task: AnyTask) -> bool:
    return task.problem.n == 0 if isinstance(task, Task) else task.source.count == 0


class CopyRoute(Route):
    """A copy, or the zeros that a sum over an empty batch gives."""

    does_arithmetic = False

    def add(self, draft: Draft, task: AnyTask) -> None:
        if isinstance(task, LayoutCopy):
            draft.copy(task.source, task.output)
            draft.note_copy(task.source, "layout")
        elif task.output.count:
            draft.copy(None, task.output)


class BiasRoute(Route):
    """Adds up partial sums. If wgrad has left none, a launch of its own first makes them."""

    def add(self, draft: Draft, task: BiasGradient) -> None:
        for partials, part in draft.bias_sums:
            draft.sum(partials, part)
        if not draft.bias_sums:
            self._add_pass(draft, task)

    def _add_pass(self, draft: Draft, task: BiasGradient) -> None:
        # A channels-last copy that another pass made reads faster, but is not worth making here.
        copies = (copy for key, copy in draft.staged.items() if key[:2] == (task.source, 1))
        channels = task.output.count
        source = next(copies, task.source).narrow(-1, 0, channels)

        parts = _countable(source, draft.options.max_bytes)
        each = partitions_of(draft, parts[0])
        shape = (len(parts) * each, channels)
        partials = draft.temporary("partial sums", source.dtype.accumulator, shape)
        for i, part in enumerate(parts):
            draft.sum(part, partials.narrow(0, i * each, each), partitioned=True)
        draft.sum(partials, task.output)


def _countable(view: View, limit: int) -> list[View]:
    """Parts whose pixels the kernel can count in 32 bits, with room to step past the end."""
    axis = max(range(len(view.shape) - 1), key=lambda i: view.shape[i])
    half = view.shape[axis] // 2
    if view.count // view.shape[-1] < limit // 2 or not half:
        return [view]
    halves = view.narrow(axis, 0, half), view.narrow(axis, half, view.shape[axis] - half)
    return [part for half_view in halves for part in _countable(half_view, limit)]
