"""Choosing a plan: every family offers routes for a task, and the cost model takes one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.planning import depthwise, hopper, implicit_gemm
from cutlass_conv.planning.bias import add_bias_gradient
from cutlass_conv.planning.movement import add_copy
from cutlass_conv.planning.plan import Declined, Draft, Plan, Route
from cutlass_conv.planning.request import BiasGradient, Packing, Request, Task
from cutlass_conv.problem import Pass

Family = Callable[[Task, DeviceInfo], Iterable[Route]]

# Assumed: of a launch's arithmetic and memory traffic, this share of the shorter still shows.
_EXPOSED = 0.2


def _strided_dgrad_routes(task: Task, info: DeviceInfo) -> Iterable[Route]:
    """The 2.x kernels do in one launch what takes the Hopper kernels one for each phase."""
    is_strided_dgrad = task.kind is Pass.DGRAD and task.problem.is_strided
    return implicit_gemm.routes(task, info) if is_strided_dgrad else ()


# In order of preference. Only the first line with a route that can do the task is costed.
FAMILIES: tuple[tuple[Family, ...], ...] = (
    (depthwise.routes,),
    (hopper.routes, _strided_dgrad_routes),
    (implicit_gemm.routes,),
)


@lru_cache(maxsize=1024)
def choose(request: Request, info: DeviceInfo) -> Plan:
    """The plan for a request that `why_unsupported` has passed."""
    draft = Draft(request, info)
    for task in request.tasks:
        if isinstance(task, BiasGradient):
            add_bias_gradient(draft, task)
            draft.close_stage("bias", draft.steps[0].kernel if task.source.count else None)
        elif isinstance(task, Packing):
            add_copy(draft, task.source, task.output)
            draft.note_copy(task.source, "layout")
            draft.close_stage("copy", None)
        elif task.problem.n == 0:
            if task.output.count:
                add_copy(draft, None, task.output)
            draft.close_stage(task.kind.value, None)
        else:
            draft, route = min(_candidates(draft, task), key=lambda pair: _rank(pair[0]))
            draft.close_stage(task.kind.value, route.kernel)
    return draft.finish()


def _candidates(draft: Draft, task: Task) -> list[tuple[Draft, Route]]:
    """The routes of pinned kernels if any can do the task, else the first line's that can."""
    lines = [[route for family in line for route in family(task, draft.info)] for line in FAMILIES]
    pinned = [r for line in lines for r in line if r.kernel.name in draft.options.pinned]
    return next(filter(None, (_tried(draft, line, task) for line in (pinned, *lines))))


def _tried(draft: Draft, routes: Iterable[Route], task: Task) -> list[tuple[Draft, Route]]:
    done = []
    for route in routes:
        with suppress(Declined):
            fork = draft.fork()
            route.add(fork, task)
            done.append((fork, route))
    return done


def _rank(draft: Draft) -> float:
    """A bare roofline would take any amount of wasted arithmetic to save a few bytes."""
    works = (step.work for step in draft.steps)
    hidden = sum(min(work.compute_seconds, work.memory_seconds(draft.info)) for work in works)
    return draft.seconds + _EXPOSED * hidden
