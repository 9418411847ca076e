"""Sizes of one class share a choice of route, and all else follows the exact size."""

import pickle
import random
from dataclasses import replace
from itertools import product

import pytest

from benchmarks.planned import H100, layers, task_of
from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.dispatch import choice
from cutlass_conv.dispatch.choice import candidates, choose
from cutlass_conv.dispatch.records import task_key
from cutlass_conv.generator.arch import get_arch
from cutlass_conv.kernels import registry
from cutlass_conv.kernels.depthwise import search
from cutlass_conv.planning import size_classes
from cutlass_conv.planning.request import Epilogue, GradientSums, Options, Request
from cutlass_conv.planning.size_classes import typical_problem, typical_task
from cutlass_conv.planning.views import View
from cutlass_conv.problem import Axis, DType, Pass, Problem
from cutlass_conv.tools.check.exactness import Case, request_for
from tests.support import assert_exact, few_sms

A100 = DeviceInfo.typical(get_arch("sm_80"))
# C, K, the filter's side, the stride and the groups.
LAYERS = [
    (3, 64, 7, 2, 1),
    (64, 64, 3, 1, 1),
    (512, 512, 3, 2, 1),
    (2048, 512, 1, 1, 1),
    (128, 128, 3, 1, 32),
    (96, 96, 3, 1, 96),
    (576, 576, 3, 2, 576),
]


def problem_of(layer, n, height, width):
    c, k, taps, stride, groups = layer
    axes = (Axis(s, (s - 1) // stride + 1, taps, stride, taps // 2) for s in (height, width))
    return Problem(n, c, k, tuple(axes), groups)


def plan_of(problem, kind, info, **options):
    return choose(Request((task_of(problem, kind),), 3, Options(**options)), info)


def forget():
    for cached in (choice._typical_route, choice._choose, search.search):
        cached.cache_clear()


def random_sides(count, low, high):
    draw = random.Random(0).randrange
    return [(draw(low, high), draw(low, high)) for _ in range(count)]


@pytest.mark.parametrize("info", [A100, H100], ids=lambda info: info.name)
def test_a_plan_does_not_depend_on_the_sizes_before_it(info):
    problems = [problem_of(one, 8, *sides) for one in LAYERS for sides in random_sides(6, 24, 40)]

    def planned(order):
        forget()
        plans = {(one, kind): plan_of(one, kind, info) for one in order for kind in Pass}
        return {key: (plan, [s.arguments for s in plan.steps]) for key, plan in plans.items()}

    assert planned(problems) == planned(problems[::-1])


@pytest.mark.parametrize("info", [A100, H100], ids=lambda info: info.name)
def test_another_size_of_a_class_searches_nothing(info, monkeypatch):
    for layer, kind in product(LAYERS, Pass):
        plan_of(problem_of(layer, 16, 120, 130), kind, info)
    monkeypatch.setattr(registry, "routes", None)
    monkeypatch.setattr(search, "_descend", None)
    for layer, kind in product(LAYERS, Pass):
        assert plan_of(problem_of(layer, 16, 171, 90), kind, info).steps


@pytest.mark.parametrize("info", [A100, H100], ids=lambda info: info.name)
def test_a_resized_route_is_one_that_its_family_offers_there(info):
    resized = 0
    for layer, kind, sides in product(LAYERS, Pass, random_sides(5, 12, 60)):
        task = task_of(problem_of(layer, 8, *sides), kind)
        if typical := typical_task(task, info.sm_count):
            offered = {route.name for route in registry.routes(task, info)}
            for route in filter(
                None, (r.resized(task, info) for r in registry.routes(typical, info))
            ):
                assert route.name in offered, task.problem
                resized += 1
    assert resized > 200


@pytest.mark.parametrize("info", [A100, H100], ids=lambda info: info.name)
def test_the_modelled_time_is_near_that_of_a_search_at_each_size(info, monkeypatch):
    dense = {(p.c, p.k, p.axes[0].taps, p.axes[0].stride, 1): p.axes[0].size for p in layers()}
    network = [*dense.items(), (LAYERS[-2], 56), (LAYERS[-1], 14)]
    problems = [
        problem_of(layer, 16, side * height // 224, side * width // 224)
        for height, width in random_sides(3, 200, 1000)
        for layer, side in network
    ]

    def seconds():
        plans = (plan_of(problem, kind, info) for problem, kind in product(problems, Pass))
        return sum(step.work.seconds(info) for plan in plans for step in plan.steps)

    by_class = seconds()
    for module in (size_classes, search):
        monkeypatch.setattr(module, "typical_problem", lambda *_: None)
    forget()
    assert by_class != (searched := seconds())
    forget()
    assert by_class <= 1.02 * searched


def test_a_later_familys_win_at_the_typical_size_costs_no_build_elsewhere():
    problem = problem_of((8, 16, 3, 1, 1), 16, 26, 43)
    typical = typical_problem(problem, H100.sm_count)
    plans = (plan_of(one, Pass.WGRAD, H100) for one in (typical, problem))
    assert [plan.stages[0].kernel.family for plan in plans] == ["mma", "hopper"]


@pytest.mark.parametrize(
    ("case", "result"),
    [
        (Case((2, 48, 132, 210), (48, 24, 1, 1), (2,), transposed=True), "output"),
        (Case((2, 256, 50, 50), (256, 256, 3, 3), (2,), (1,)), "grad_input"),
        (Case((32, 64, 28, 28), (100, 64, 1, 1)), "output"),
        (Case((64, 3, 35, 35), (255, 3, 3, 3), padding=(1,)), "output"),
    ],
    ids=["gaps", "phases", "ragged", "ragged stem"],
)
def test_a_class_asks_the_later_family_where_it_wins(case, result):
    request = request_for(case, result, H100.arch)
    assert typical_task(request.tasks[0], H100.sm_count)
    assert choose(request, H100).stages[0].kernel.name.startswith("mma_")


def test_a_new_class_drafts_only_the_route_that_it_takes(monkeypatch):
    forget()
    monkeypatch.setattr(choice, "_cheapest", None)
    for layer, kind in product(LAYERS[1:4] + LAYERS[5:], Pass):
        assert plan_of(problem_of(layer, 16, 120, 130), kind, H100).steps


def test_cuts_follow_the_exact_size():
    small, large = (problem_of(LAYERS[1], 64, 500, width) for width in (524, 525))
    assert typical_problem(small, H100.sm_count) == typical_problem(large, H100.sm_count)
    assert [len(plan_of(one, Pass.FPROP, H100).steps) for one in (small, large)] == [1, 2]


def test_a_kernel_that_cannot_do_the_exact_size_is_passed_over():
    """The 2.x stem counts the bits of a window's rows in 32 bits."""
    square, wide = (problem_of((3, 8, 7, 1, 1), 1, *hw) for hw in ((3500, 3500), (7, 1750000)))
    turing = DeviceInfo.typical(get_arch("sm_75"))
    assert typical_problem(square, turing.sm_count) == typical_problem(wide, turing.sm_count)
    names = [plan_of(one, Pass.FPROP, turing).stages[0].kernel.name for one in (square, wide)]
    assert ["stem" in name for name in names] == [True, False]


def test_only_planes_that_are_aligned_at_the_exact_size_are_read_in_place():
    def copies(width):
        case = Case((16, 256, 28, width), (256, 256, 1, 1), layouts=("nchw",) * 3)
        request = request_for(case, "output", H100.arch)
        return typical_task(request.tasks[0], H100.sm_count), len(choose(request, H100).copies)

    (aligned, few), (ragged, more) = copies(28), copies(27)
    assert (aligned == ragged, few, more) == (True, 0, 1)


def test_a_plan_can_be_pickled_with_its_work():
    plan = plan_of(problem_of(LAYERS[1], 8, 40, 40), Pass.WGRAD, H100)
    loaded = pickle.loads(pickle.dumps(plan))
    assert [step.work for step in loaded.steps] == [step.work for step in plan.steps]


@pytest.mark.parametrize("wish", ["pinned", "routes"])
def test_a_pin_or_a_record_overrules_the_class(wish):
    problem, name = problem_of(LAYERS[1], 8, 40, 40), "mma_fprop_f16_128x32x32_4stage"
    assert plan_of(problem, Pass.FPROP, H100).stages[0].kernel.name != name
    record = task_key(task_of(problem, Pass.FPROP)), f"{name} waves=1"
    options = {wish: frozenset([name if wish == "pinned" else record])}
    assert plan_of(problem, Pass.FPROP, H100, **options).stages[0].kernel.name == name


def test_a_fused_steps_tasks_have_classes():
    def request(width):
        task = task_of(problem_of(LAYERS[1], 8, 40, width), Pass.DGRAD)
        like = replace(task.x, slot=3)
        vector = like.restrided(like.shape, (0, 0, 0, 1))
        sums = GradientSums(
            View("sums", 4, DType.F32, (2, 1, 64), (64, 64, 1)), 64, like, vector, vector
        )
        return Request((replace(task, epilogue=Epilogue(residual=like), moments=sums),), 5)

    near, far = (typical_task(request(width).tasks[0], H100.sm_count) for width in (41, 45))
    assert near == far
    assert near.moments.input.shape == near.epilogue.residual.shape == near.x.shape
    by_class, searched = (
        choose(request(45), H100),
        candidates(request(45), request(45).tasks[0], H100),
    )
    assert by_class in [plan for _, plan in searched]


def test_a_crop_has_no_class():
    task = task_of(problem_of(LAYERS[1], 8, 40, 40), Pass.FPROP)
    crop = task_of(problem_of(LAYERS[1], 8, 40, 44), Pass.FPROP).x.narrow(2, 0, 40)
    assert typical_task(task, 132)
    assert typical_task(replace(task, x=crop), 132) is None


@pytest.mark.parametrize("arch", ["sm_80", pytest.param("sm_90", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "case",
    [
        Case((2, 16, 13, 47), (24, 16, 3, 2), padding=(1, 1)),
        Case((1, 8, 1, 1531), (8, 8, 1, 3)),
        Case((3, 8, 67, 23), (8, 1, 3, 3), (2, 2), (1, 1), groups=8),
        Case((2, 8, 9, 71), (8, 1, 2, 3), padding=(1, 1), groups=8),
    ],
    ids=["dense", "1D", "strided depthwise", "depthwise"],
)
def test_results_are_exact_at_a_size_that_is_far_from_the_typical_one(case, arch):
    (task,) = request_for(case, "output", get_arch(arch)).tasks
    assert typical_task(task, 4).problem != task.problem
    with few_sms(4, arch=arch) as device:
        assert_exact(case, device)
