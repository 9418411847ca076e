"""Whole runs on tiny shapes: on the GPU if there is one, else in the simulator."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cutlass_conv as cc
from cutlass_conv.ops import functional
from cutlass_conv.ops.channels_last import BACKWARD_CHANNELS_LAST
from cutlass_conv.ops.convolution import BACKWARD, FORWARD
from cutlass_conv.ops.operator import OPERATORS
from cutlass_conv.tools.bench import harness, layers
from cutlass_conv.tools.bench.building import kernels_for
from cutlass_conv.tools.bench.networks import Decoder, Layer
from cutlass_conv.tools.bench.results import Status
from cutlass_conv.tools.bench.selection import MODES, SUITES
from cutlass_conv.tools.inspecting.interception import device_of
from tests.tools.bench.support import TINY, HostClock, clock_for, rows_of, statuses, tiny

OK = {Status.OK}
ONE_LAYER = (replace(TINY, layers=TINY.layers[:1]),)


@pytest.fixture
def clock(device):
    return clock_for(device)


@pytest.fixture
def host_clock():
    with cc.simulate("sm_80"):
        yield HostClock()


@pytest.fixture
def quick_compile(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


def spoil(op, change):
    """`change` gets the memory of the operator's results, after the real kernels have run."""

    class Spoiler(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is op:
                change(result)
            return result

    return Spoiler()


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_layers_are_verified_and_timed_in_every_pass_and_mode(clock, layout):
    rows = rows_of(tiny(layouts=(layout,)), clock)
    assert statuses(rows) == {"cutlass": OK, "cudnn": OK}
    assert len({(r.label, r.contestant, r.mode) for r in rows}) == len(rows) == 2 * 3 * 2 * 3
    for row in rows:
        assert 0 < row.q1_us <= row.median_us <= row.q3_us
        assert 0 < row.error < 0.01
        assert row.copies >= 2
        assert (row.label.step in row.detail) == row.is_ours
        assert (1.8 < row.modelled_us < 100) if row.is_ours else row.modelled_us is None
        assert "copy" in row.detail or layout == "nhwc" or not row.is_ours


def test_fused_layers_meet_both_of_cudnns_ways(host_clock, monkeypatch):
    names = [a.name for a in torch.ops.aten.cudnn_convolution_add_relu.default._schema.arguments]

    def by_its_schema(*values):
        a = dict(zip(names, values, strict=True))
        rest = (a[name] for name in ("bias", "stride", "padding", "dilation", "groups"))
        return torch.relu(torch.conv2d(a["self"], a["weight"], *rest) + a["alpha"] * a["z"])

    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", by_its_schema)
    rows = rows_of(tiny(suites=("fused",)), host_clock)
    assert statuses(rows) == {"cutlass": OK, "cudnn_fused": OK, "cudnn": OK}
    assert max(row.error for row in rows) < 0.01


def test_a_failing_baseline_is_a_row(host_clock):
    rows = rows_of(tiny(suites=("fused",)), host_clock)  # a CPU has no cuDNN
    assert statuses(rows) == {"cutlass": OK, "cudnn_fused": {Status.FAILED}, "cudnn": OK}
    assert all("cudnn_convolution_add_relu" in r.detail for r in rows if r.status is Status.FAILED)


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize("suite", ["inference", pytest.param("training", marks=pytest.mark.slow)])
def test_whole_models(clock, suite):
    rows = rows_of(tiny(suites=(suite,), compiled=SUITES, layouts=("nhwc", "nchw")), clock)
    assert statuses(rows) == dict.fromkeys(("cutlass_fused", "cutlass", "cudnn", "compile"), OK)
    assert all(0 < row.error < 5e-3 for row in rows)
    ours = [row.detail for row in rows if row.is_ours]
    assert all(("wgrad" in kernels) == (suite == "training") for kernels in ours)


def test_training_steps_update_with_gradients_but_leave_the_weights(device):
    (case,) = harness.cases_of(tiny(suites=("training",)))
    contest = case.stage(device)
    step = contest.call("cutlass")
    with torch.autograd.profiler.profile() as profile:
        first = step(*contest.operands)
    assert any("SGD.step" in event.name for event in profile.function_events)
    assert torch.equal(step(*contest.operands), first)


@pytest.mark.slow
def test_a_fused_training_step_is_built_ahead_and_its_gradients_are_judged(device, monkeypatch):
    (case,) = harness.cases_of(tiny(suites=("training",), compiled=SUITES))
    contest, info = case.stage(device), device_of(torch.empty(0, device=device)).info
    with cc.trace() as ran:
        contest.call("cutlass_fused")(*contest.operands)
    assert {one.kernel for one in ran.launches} <= {one.name for one in kernels_for([case], info)}
    assert contest.objection("cutlass_fused") is None

    def skewed(*args, real=BACKWARD_CHANNELS_LAST.below_autograd):
        dx, dw, db = real(*args)
        return dx, dw * 1.2, db

    monkeypatch.setattr(BACKWARD_CHANNELS_LAST, "below_autograd", skewed)
    assert "weight is off by" in contest.objection("cutlass_fused")


@pytest.mark.slow
def test_a_decoder_is_judged_and_timed_against_eager(host_clock, device):
    config = {"block_out_channels": (16,), "norm_num_groups": 4}
    decoders = (Decoder("tiny", "AutoencoderKL", config, (1, 4, 6, 5)),)
    selection = tiny(suites=("decoders",), decoders=decoders, modes=("eager",))
    with cc.trace() as ran:
        rows = rows_of(selection, host_clock)
    assert statuses(rows) == {"cutlass_fused": OK, "cudnn": OK}
    info = device_of(torch.empty(0, device=device)).info
    known = {spec.name for spec in kernels_for(harness.cases_of(selection), info)}
    assert {launch.kernel for launch in ran.launches} == known


def test_every_kernel_is_known_before_the_run(device):
    selection = tiny(suites=SUITES, layouts=("nhwc", "nchw"), modes=("eager",), rounds=1)
    info = device_of(torch.empty(0, device=device)).info
    for case in harness.cases_of(selection):
        contest = case.stage(device)
        with cc.trace() as ran:
            contest.call(case.contestants[0])(*contest.operands)
        launched = {launch.kernel for launch in ran.launches}
        assert set() < launched <= {spec.name for spec in kernels_for([case], info)}, case.label


@pytest.mark.parametrize("wrong", [0.05, float("nan")])
def test_one_wrong_element_is_reported_and_never_timed(host_clock, wrong):
    with spoil(FORWARD, lambda y: y[-1, -1, -1, -1].add_(wrong)):
        rows = rows_of(tiny(passes=("fprop",)), host_clock)
    assert statuses(rows) == {"cutlass": {Status.WRONG}, "cudnn": OK}
    assert all(r.median_us is None and "mma_fprop" in r.detail for r in rows if r.is_ours)


def test_a_wrong_model_is_reported(host_clock):
    with spoil(FORWARD, lambda y: y[-1, :2].zero_()):
        rows = rows_of(tiny(suites=("training",), modes=("eager",)), host_clock)
    assert statuses(rows) == {"cutlass": {Status.WRONG}, "cudnn": OK}


def test_a_wrong_gradient_is_reported_though_the_output_is_right(host_clock, monkeypatch):
    real = OPERATORS[BACKWARD].op

    def skewed(*args):
        dx, dw, db = real(*args)
        return dx, dw * 1.05, db

    monkeypatch.setattr(OPERATORS[BACKWARD], "op", skewed)
    rows = rows_of(tiny(suites=("training",), modes=("eager",)), host_clock)
    assert statuses(rows) == {"cutlass": {Status.WRONG}, "cudnn": OK}
    assert "grad_weight" in rows[0].detail


def test_a_wrong_baseline_is_not_timed_and_excuses_nothing(host_clock, monkeypatch):
    real = torch.conv2d
    monkeypatch.setattr(torch, "conv2d", lambda x, *a: real(x if x.itemsize == 8 else -x, *a))
    with spoil(FORWARD, lambda y: y.mul_(1.05)):
        rows = rows_of(tiny(passes=("fprop",)), host_clock)
    assert statuses(rows) == {"cutlass": {Status.WRONG}, "cudnn": {Status.WRONG}}


def test_pytorch_cannot_pass_for_ours(host_clock, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(functional, "conv2d", torch.conv2d)
        rows = rows_of(tiny(passes=("fprop",), networks=ONE_LAYER), host_clock)
    assert (rows[0].status, rows[0].detail) == (Status.FAILED, "it launched 0 kernels of ours")
    monkeypatch.setattr("cutlass_conv.ops.operator.why_unsupported", lambda *_: "planted")
    unplanned = (replace(TINY, layers=(Layer(8, 8, 11, 1),)),)
    rows = rows_of(tiny(passes=("fprop",), networks=unplanned), host_clock)
    assert (rows[0].status, rows[0].detail) == (Status.FAILED, "UnsupportedError: planted")


def test_running_out_of_memory_costs_only_that_case(host_clock, monkeypatch):
    real = layers.LayerContest.reference

    def reference(contest):
        if contest.label.step == "dgrad":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(contest)

    monkeypatch.setattr(layers.LayerContest, "reference", reference)
    for row in rows_of(tiny(networks=ONE_LAYER), host_clock):
        assert row.status is (Status.OUT_OF_MEMORY if row.label.step == "dgrad" else Status.OK)


def test_a_lost_gpu_ends_the_run_with_every_row_written(host_clock):
    def fault():
        raise RuntimeError("an illegal memory access")

    def progress(*_):
        host_clock.synchronize = fault

    rows = rows_of(tiny(networks=ONE_LAYER, modes=("graph",)), host_clock, progress=progress)
    assert [row.status for row in rows[::2]] == [Status.OK, Status.FAILED, Status.SKIPPED]
    assert "illegal memory access" in rows[2].detail
    assert "lost in layers: 8>16 3x3 s2 @7 dgrad" in rows[4].detail


def test_the_profiler_comes_after_all_other_timing(host_clock):
    rows_of(tiny(networks=ONE_LAYER), host_clock)
    assert [use for use, _ in itertools.groupby(host_clock.uses)] == ["events", "profiler"]


def test_a_budget_keeps_time_for_the_profiler_and_names_what_it_skipped(host_clock):
    elapsed = [0]

    def progress(place, total, rows):
        if rows[0].status is Status.OK:
            elapsed[0] += 5 if rows[0].mode == "kernel" else 43

    selection = tiny(networks=ONE_LAYER, seconds=100)
    rows = rows_of(selection, host_clock, progress=progress, now=lambda: elapsed[0])
    assert {(row.label.step, row.mode) for row in rows if row.status is Status.OK} == set(
        itertools.product(("fprop", "dgrad"), MODES)
    )
    assert [r.detail for r in rows if r.label.step == "wgrad"] == ["the time budget ran out"] * 6


def test_a_compile_that_would_overrun_the_budget_is_not_started(host_clock, monkeypatch):
    monkeypatch.setattr(torch, "compile", None)
    selection = tiny(suites=("training",), compiled=SUITES, seconds=30)
    rows = rows_of(selection, host_clock, now=lambda: 0)
    skipped = {name: {Status.SKIPPED} for name in ("compile", "cutlass_fused")}
    assert statuses(rows) == {"cutlass": OK, "cudnn": OK} | skipped


def test_without_its_package_a_network_still_has_its_layers_timed(host_clock):
    network = replace(ONE_LAYER[0], needs="absent_package")
    for row in rows_of(tiny(suites=("layers", "training"), networks=(network,)), host_clock):
        assert (row.status is Status.OK) == (row.label.suite == "layers")
        assert ("pip install absent_package" in row.detail) == (row.label.suite == "training")


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_cudnn_benchmarks_for_every_call_in_the_timed_type(host_clock, monkeypatch, dtype):
    cudnn, real, seen = torch.backends.cudnn, torch.conv2d, set()

    def settings():
        return cudnn.enabled, cudnn.benchmark, cudnn.conv.fp32_precision == "tf32"

    def watched(x, *rest):
        seen.add((x.dtype == torch.float64, *settings()))
        return real(x, *rest)

    before, tf32 = settings(), dtype == "fp16"
    monkeypatch.setattr(torch, "conv2d", watched)
    rows = rows_of(tiny(passes=("fprop",), networks=ONE_LAYER, dtype=dtype), host_clock)
    assert statuses(rows) == {"cutlass": OK, "cudnn": OK}
    assert seen == {(False, True, True, tf32), (True, False, True, tf32)}
    assert settings() == before


@pytest.mark.parametrize("step", ["fprop", "dgrad", "wgrad"])
def test_the_reference_is_autograds_though_it_is_made_in_parts(step):
    network = replace(TINY, layers=(Layer(4, 6, 9, 3, 2, 1, 2, 2),))
    (case,) = harness.cases_of(tiny(networks=(network,), batches=(35,), passes=(step,)))
    contest = case.stage(torch.device("cpu"))
    x, w = (t.double().requires_grad_() for t in (contest.x, contest.w))
    y = torch.nn.functional.conv2d(x, w, stride=2, padding=1, dilation=2, groups=2)
    y.backward(contest.y.double())
    expected = {"fprop": y, "dgrad": x.grad, "wgrad": w.grad}[step]
    torch.testing.assert_close(contest.reference(), expected.detach())
