"""Choosing a plan: every family offers routes for a task, and the cost model takes one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, islice
from operator import itemgetter

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.dispatch import records
from cutlass_conv.dispatch.records import Records
from cutlass_conv.errors import ToolchainError
from cutlass_conv.generator.bundle import Prebuilt, prebuilt_kernels
from cutlass_conv.kernels import registry
from cutlass_conv.kernels.common.functor import general_name
from cutlass_conv.kernels.movement import launches as movement
from cutlass_conv.planning.cost import Work, touched_bytes
from cutlass_conv.planning.plan import Adapted, Declined, Draft, Plan, Route, Step
from cutlass_conv.planning.request import AnyTask, Options, Request, Task

# A family must beat those before it in the registry by this factor. A smaller difference is within
# the model's error, and would cost the user another build.
_MARGIN = 1.1


def choose(request: Request, info: DeviceInfo) -> Plan:
    """The plan for a request that `why_unsupported` has passed."""
    planned = replace(info, sm_count=sm_count) if (sm_count := request.options.sm_count) else info
    plan = _choose(request, planned, records.load(info), prebuilt_kernels(info.arch))
    if isinstance(plan, str):
        raise ToolchainError(plan)
    return plan


def candidates(request: Request, task: Task, info: DeviceInfo) -> list[tuple[str, Plan]]:
    """Distinct ways to do one task of a request, by route name. The cost model's comes first."""
    prebuilt = prebuilt_kernels(info.arch)
    draft = _draft(replace(request, tasks=(task,)), info, prebuilt)
    tried = _tried(draft, registry.routes(task, info), task, prebuilt)
    found: dict[tuple[Step, ...], tuple[str, Plan]] = {}
    for fork, route in (_best(draft, task, None, prebuilt), *sorted(tried, key=_rank)):
        fork.close_stage(task.name, route)
        plan = fork.finish()
        found.setdefault(plan.steps, (route.name, plan))
    return list(found.values())


def _draft(request: Request, info: DeviceInfo, prebuilt: Prebuilt) -> Draft:
    chosen: dict[Task, Route] = {}  # since every route of the main task asks the same

    def plan(draft: Draft, task: Task) -> None:
        if task not in chosen:
            chosen[task] = _best(draft, task, None, prebuilt)[1]
        chosen[task].add(draft, task)

    return Draft(request, info, movement, prebuilt.names, plan)


@lru_cache(maxsize=256)
def _choose(request: Request, info: DeviceInfo, tuned: Records, prebuilt: Prebuilt) -> Plan | str:
    """That no kernel can be had is remembered too, since a fused step asks on every call."""
    draft, overruled = _draft(request, info, prebuilt), dict(request.options.routes)
    for task in request.tasks:
        key = records.task_key(task) if overruled or tuned.winners else ""
        winner = overruled.get(key) or tuned.winners.get(key)
        try:
            draft, route = _best(draft, task, winner, prebuilt)
        except ToolchainError as error:
            return str(error)
        draft.close_stage(task.name, route, is_tuned=route.name == winner)
    is_free = bool(tuned.winners) and request.options == Options()
    cudnn_won = is_free and tuned.winners.get(records.call_key(request)) == records.CUDNN
    return replace(draft.finish(), cudnn_won=cudnn_won)


def _best(
    draft: Draft, task: AnyTask, winner: str | None, prebuilt: Prebuilt
) -> tuple[Draft, Route]:
    """A pinned kernel if one can do the task, else tuning's winner, else the cost model's."""
    pins = sorted(map(general_name, draft.options.pinned))
    routes = registry.routes(task, draft.info, pins + (winner.split()[:1] if winner else []))
    for offered in (
        [route for route in routes if route.kernel.name in pins],
        [route for route in routes if winner and route.name == winner],
        [route for route in routes if route.is_automatic],
    ):
        if best := _cheapest(draft, offered, task, prebuilt):
            return best
    what = task.problem if isinstance(task, Task) else list(task.source.shape)
    raise ToolchainError(
        f"compiling is switched off, and no bundled kernel for {draft.info.arch.name} can do the "
        f"{task.name} of {what}. Make the bundle again with this model, dtype and pass, or unset "
        "CUTLASS_CONV_COMPILE."
    )


def _cheapest(
    draft: Draft, routes: Iterable[Route], task: AnyTask, prebuilt: Prebuilt
) -> tuple[Draft, Route] | None:
    best, to_beat = None, math.inf
    floor = Work(touched_bytes(task)).seconds(draft.info) if isinstance(task, Task) else 0
    for _, family in groupby(routes, lambda route: route.kernel.family):
        tried = list(_promising(draft, family, task, prebuilt, to_beat)) if to_beat > floor else []
        if tried and (rank := _rank(own := min(tried, key=_rank))) < to_beat:
            best, to_beat = own, rank / _MARGIN
    return best


def _promising(
    draft: Draft, routes: Iterable[Route], task: AnyTask, prebuilt: Prebuilt, to_beat: float
) -> Iterator[tuple[Draft, Route]]:
    """Drafts of the routes with no estimate, and of the best that works of those with one.

    An estimate leaves out what adapts a task, so each way of doing that has its own best.
    """
    estimated: dict[tuple[str, ...], list[tuple[float, Route]]] = {}
    for route in routes:
        if route.estimate is None:
            yield from _tried(draft, [route], task, prebuilt)
        else:
            estimated.setdefault(_adaptations(route), []).append((route.estimate(), route))
    for alike in estimated.values():
        order = (route for rank, route in sorted(alike, key=itemgetter(0)) if rank < to_beat)
        for tried in islice(_tried(draft, order, task, prebuilt), 1):
            to_beat = min(to_beat, _rank(tried))
            yield tried


def _adaptations(route: Route) -> tuple[str, ...]:
    return (route.label, *_adaptations(route.inner)) if isinstance(route, Adapted) else ()


def _tried(
    draft: Draft, routes: Iterable[Route], task: AnyTask, prebuilt: Prebuilt
) -> Iterator[tuple[Draft, Route]]:
    for route in routes:
        fork = draft.fork()
        try:
            route.add(fork, task)
        except Declined:
            continue
        if all(prebuilt.allows(step.kernel) for step in fork.steps):
            yield fork, route


def _rank(tried: tuple[Draft, Route]) -> float:
    return sum(step.work.rank(tried[0].info) for step in tried[0].steps)
