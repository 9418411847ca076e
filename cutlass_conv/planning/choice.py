"""Choosing a plan: every family offers routes for a task, and the cost model takes one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.planning import depthwise, hopper, implicit_gemm
from cutlass_conv.planning.bias import add_bias_gradient
from cutlass_conv.planning.movement import add_copy
from cutlass_conv.planning.plan import Draft, Plan, Route
from cutlass_conv.planning.request import BiasGradient, Packing, Request, Task

Family = Callable[[Task, DeviceInfo], Iterable[Route]]

# In order of preference. Only the first line that offers a route is costed.
FAMILIES: tuple[tuple[Family, ...], ...] = (
    (depthwise.routes,),
    (hopper.routes, implicit_gemm.routes),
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
            tried = [(_tried(draft, route, task), route) for route in _routes(task, draft)]
            draft, route = min(tried, key=lambda pair: _rank(pair[0]))
            draft.close_stage(task.kind.value, route.kernel)
    return draft.finish()


def _routes(task: Task, draft: Draft) -> list[Route]:
    offers = ([r for family in line for r in family(task, draft.info)] for line in FAMILIES)
    lines = [line for line in offers if line]
    pinned = [r for line in lines for r in line if r.kernel.name in draft.options.pinned]
    return pinned or lines[0]


def _tried(draft: Draft, route: Route, task: Task) -> Draft:
    fork = draft.fork()
    route.add(fork, task)
    return fork


def _rank(draft: Draft) -> tuple[float, float]:
    """Where memory sets the time, routes tie: take the one that leaves the most slack."""
    return draft.seconds, sum(step.work.compute_seconds for step in draft.steps)
