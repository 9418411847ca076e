"""Choosing a plan: every family offers routes for a task, and the cost model takes one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, islice
from operator import attrgetter, itemgetter
from typing import NamedTuple

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.dispatch import records
from cutlass_conv.dispatch.records import Records
from cutlass_conv.errors import ToolchainError
from cutlass_conv.generator.bundle import Prebuilt, prebuilt_kernels
from cutlass_conv.kernels import registry
from cutlass_conv.kernels.common.functor import general_name
from cutlass_conv.kernels.movement import launches as movement
from cutlass_conv.planning import staging
from cutlass_conv.planning.cost import Work, touched_bytes
from cutlass_conv.planning.plan import Adapted, Declined, Draft, Plan, Route, Step
from cutlass_conv.planning.request import AnyTask, Options, Request, Task
from cutlass_conv.planning.size_classes import typical_task

# A family must beat those before it in the registry by this factor. A smaller difference is within
# the model's error, and would cost the user another build.
_MARGIN = 1.1
_RANK = attrgetter("rank")


class _Tried(NamedTuple):
    """A route, and the fork of a draft that it has added its launches to."""

    draft: Draft
    route: Route
    rank: float


def choose(request: Request, info: DeviceInfo) -> Plan:
    """The plan for a request that `why_unsupported` has passed."""
    planned = replace(info, sm_count=sm_count) if (sm_count := request.options.sm_count) else info
    tuned, prebuilt = records.load(info), prebuilt_kernels(info.arch)
    options = request.options
    is_decided = options.pinned or any(_winners(request, tuned))
    plan = None if is_decided else _by_size_class(request, planned, prebuilt)
    if isinstance(chosen := plan or _choose(request, planned, tuned, prebuilt), str):
        raise ToolchainError(chosen)
    is_free = bool(tuned.winners) and options == Options()
    cudnn_won = is_free and tuned.winners.get(records.call_key(request)) == records.CUDNN
    return replace(chosen, cudnn_won=True) if cudnn_won else chosen


def candidates(request: Request, task: Task, info: DeviceInfo) -> list[tuple[str, Plan]]:
    """Distinct ways to do one task of a request, by route name. The cost model's comes first."""
    prebuilt = prebuilt_kernels(info.arch)
    draft = _draft(replace(request, tasks=(task,)), info, prebuilt)
    tried = _tried(draft, registry.routes(task, info), task, prebuilt)
    found: dict[tuple[tuple[Step, Work], ...], tuple[str, Plan]] = {}
    for fork, route, _ in (_best(draft, task, None, prebuilt), *sorted(tried, key=_RANK)):
        fork.close_stage(task.name, route)
        plan = fork.finish()
        found.setdefault(tuple((step, step.work) for step in plan.steps), (route.name, plan))
    return list(found.values())


def _draft(request: Request, info: DeviceInfo, prebuilt: Prebuilt) -> Draft:
    chosen: dict[Task, Route] = {}  # since every route of the main task asks the same

    def plan(draft: Draft, task: Task) -> None:
        if task not in chosen:
            chosen[task] = _best(draft, task, None, prebuilt).route
        chosen[task].add(draft, task)

    return Draft(request, info, movement, prebuilt.names, plan)


def _winners(request: Request, tuned: Records) -> tuple[str | None, ...]:
    """For each task, the name of the route that tuning or an override asks for."""
    if not (request.options.routes or tuned.winners):
        return (None,) * len(request.tasks)
    overruled, keys = dict(request.options.routes), map(records.task_key, request.tasks)
    return tuple([overruled.get(key) or tuned.winners.get(key) for key in keys])


@lru_cache(maxsize=256)
def _choose(request: Request, info: DeviceInfo, tuned: Records, prebuilt: Prebuilt) -> Plan | str:
    """The best plan at the request's own size.

    That no kernel can be had is remembered too, since a fused step asks on every call.
    """
    draft = _draft(request, info, prebuilt)
    for task, winner in zip(request.tasks, _winners(request, tuned), strict=True):
        try:
            draft, route, _ = _best(draft, task, winner, prebuilt)
        except ToolchainError as error:
            return str(error)
        draft.close_stage(task.name, route, is_tuned=bool(winner) and route.name == winner)
    return draft.finish()


def _by_size_class(request: Request, info: DeviceInfo, prebuilt: Prebuilt) -> Plan | None:
    """The plan of the routes that are best at the typical size, if they can do this one."""
    passes = [task for task in request.tasks if isinstance(task, Task)]
    typical = [one for task in passes if (one := typical_task(task, info.sm_count))]
    if not typical or len(typical) < len(passes):
        return None
    alike, draft = iter(typical), _draft(request, info, prebuilt)
    for task in request.tasks:
        route = None
        if isinstance(task, Task):
            own = Request((next(alike),), request.slots, request.options, request.is_in_place)
            route = (best := _typical_route(own, info, prebuilt)) and best.resized(task, info)
        if route is None:
            try:
                draft, route, _ = _best(draft, task, None, prebuilt)
            except ToolchainError:
                return None
        elif not _add(draft, route, task, prebuilt):
            return None
        draft.close_stage(task.name, route)
    return draft.finish()


@lru_cache(maxsize=4096)
def _typical_route(request: Request, info: DeviceInfo, prebuilt: Prebuilt) -> Route | None:
    """The best of the first family that offers any, for a request's one task.

    A later family's win gives None. It costs a build, and may hold at one size only.
    """
    (task,), families = request.tasks, iter(registry.FAMILIES)

    def offered(names: Iterable[str]) -> list[Route]:
        return [one for one in registry.routes(task, info, (), tuple(names)) if one.is_automatic]

    own = next(filter(None, (offered([name]) for name in families)), [])
    rivals = offered(families) if own and own[0].may_lose(task) else []
    routes = own + rivals
    # Estimates leave out copies and adaptations, so they compare only routes that need the same.
    is_estimated = all(one.estimate and not isinstance(one, Adapted) for one in routes)
    if rivals and isinstance(task, Task) and staging.may_copy(task):
        is_estimated = False
    if prebuilt.is_bundle or not (own and (is_estimated or len(routes) == 1)):
        tried = _cheapest(_draft(request, info, prebuilt), routes, task, prebuilt)
        return tried.route if tried and tried.route in own else None
    ranks = [one.estimate() if one.estimate else 0 for one in routes]
    best = min(range(len(own)), key=ranks.__getitem__)
    return None if min(ranks) < ranks[best] / _MARGIN else own[best]


def _best(draft: Draft, task: AnyTask, winner: str | None, prebuilt: Prebuilt) -> _Tried:
    """A pinned kernel if one can do the task, else tuning's winner, else the cost model's."""
    pins = sorted(map(general_name, draft.options.pinned))
    routes = registry.routes(task, draft.info, pins + (winner.split()[:1] if winner else []))
    for offered in (
        [route for route in routes if pins and route.kernel.name in pins],
        [route for route in routes if winner and route.name == winner],
        [route for route in routes if route.is_automatic],
    ):
        if offered and (best := _cheapest(draft, offered, task, prebuilt)):
            return best
    what = task.problem if isinstance(task, Task) else list(task.source.shape)
    raise ToolchainError(
        f"compiling is switched off, and no bundled kernel for {draft.info.arch.name} can do the "
        f"{task.name} of {what}. Make the bundle again with this model, dtype and pass, or unset "
        "CUTLASS_CONV_COMPILE."
    )


def _cheapest(
    draft: Draft, routes: Iterable[Route], task: AnyTask, prebuilt: Prebuilt
) -> _Tried | None:
    best, to_beat = None, math.inf
    floor = Work(touched_bytes(task)).seconds(draft.info) if isinstance(task, Task) else 0
    for _, family in groupby(routes, lambda route: route.kernel.family):
        tried = list(_promising(draft, family, task, prebuilt, to_beat)) if to_beat > floor else []
        if tried and (own := min(tried, key=_RANK)).rank < to_beat:
            best, to_beat = own, own.rank / _MARGIN
    return best


def _promising(
    draft: Draft, routes: Iterable[Route], task: AnyTask, prebuilt: Prebuilt, to_beat: float
) -> Iterator[_Tried]:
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
            to_beat = min(to_beat, tried.rank)
            yield tried


def _adaptations(route: Route) -> tuple[str, ...]:
    return (route.label, *_adaptations(route.inner)) if isinstance(route, Adapted) else ()


def _tried(
    draft: Draft, routes: Iterable[Route], task: AnyTask, prebuilt: Prebuilt
) -> Iterator[_Tried]:
    for route in routes:
        if _add(fork := draft.fork(), route, task, prebuilt):
            yield _Tried(fork, route, sum([step.work.rank(fork.info) for step in fork.steps]))


def _add(draft: Draft, route: Route, task: AnyTask, prebuilt: Prebuilt) -> bool:
    """Whether the route could do the task. If not, the draft is spoilt."""
    try:
        route.add(draft, task)
    except Declined:
        return False
    return not prebuilt.is_bundle or all(prebuilt.allows(step.kernel) for step in draft.steps)
