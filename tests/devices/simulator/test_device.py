import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from cutlass_conv.devices.simulator import Counters, Simulator, program
from cutlass_conv.errors import SimulatorError
from cutlass_conv.generator import cache
from cutlass_conv.generator.arch import get_arch
from tests.devices.simulator.snippets import launch_on, words

SM_90 = get_arch("sm_90")
# Enough blocks that a launch takes on more host threads.
BLOCKS = 2000
COUNT = "atom.global.add.u32 %r1, [%e0], 1;"


def counting(ptx):
    simulator, like = Simulator(SM_90), [words(32)]
    launcher = simulator.load(ptx.build(COUNT, like)).prepare(launch_on(like, grid=(BLOCKS, 1, 1)))

    def count(_=None):
        counts = words(32)
        launcher([counts.ctypes.data], 0)
        assert set(counts) == {BLOCKS}

    return simulator, count


def test_description():
    assert Simulator(SM_90).info.name == "simulator (sm_90)"
    assert Simulator(SM_90).info.sm_count == 132
    assert Simulator(SM_90, sm_count=3).info.sm_count == 3
    with pytest.raises(ValueError, match="sm_count"):
        Simulator(SM_90, sm_count=0)


def test_every_block_of_a_grid_runs_once(ptx):
    out = words(np.zeros((5, 4, 6)))
    body = """mov.u32 %r1, %ctaid.z; mov.u32 %r2, %nctaid.y; mov.u32 %r3, %ctaid.y;
        mad.lo.u32 %r1, %r1, %r2, %r3; mov.u32 %r2, %nctaid.x; mad.lo.u32 %r1, %r1, %r2, %b;
        mad.wide.u32 %rd1, %r1, 4, %a0; mov.u32 %r4, %cluster_ctarank; add.u32 %r4, %r4, 1;
        red.global.add.u32 [%rd1], %r4;"""
    ptx(body, out, grid=(6, 4, 5), cluster=(3, 2, 1), threads=1)
    assert (out == np.tile([[1, 2, 3], [4, 5, 6]], (5, 2, 2))).all()


def test_many_threads_launch_at_once(ptx):
    simulator, count = counting(ptx)
    count()
    before = simulator.counters
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(12)))
    assert simulator.counters - before == Counters(0, 12 * BLOCKS * 128, 12 * BLOCKS * 128, 12)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_launch(ptx):
    _, count = counting(ptx)
    count()
    child = multiprocessing.get_context("fork").Process(target=count, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_fault_leaves_nothing_behind(ptx):
    stuck = """cp.async.ca.shared.global [%s], [%a0], 4; cp.async.commit_group;
        setp.lt.u32 %p1, %t, 32; @%p1 bar.sync 0; trap;"""
    with pytest.raises(SimulatorError, match="trap"):
        ptx(stuck, words(1), threads=64, shared_bytes=4)
    out = words(64)
    body = """st.shared.u32 [%s], 5; cp.async.wait_all; bar.sync 0;
        ld.shared.u32 %r1, [%s]; st.global.u32 [%e0], %r1;"""
    ptx(body, out, threads=64, shared_bytes=4)
    assert set(out) == {5}


def test_the_host_flushing_subnormals_does_not_reach_a_kernel(ptx):
    data = words([1] * 32)
    torch.set_flush_denormal(True)
    try:
        ptx("ld.global.f32 %f1, [%e0]; add.f32 %f1, %f1, %f1; st.global.f32 [%e0], %f1;", data)
    finally:
        torch.set_flush_denormal(False)
    assert set(data) == {2}


def test_architectures_share_a_translation(ptx, monkeypatch):
    Simulator(SM_90).load(ptx.build("mov.u32 %r1, 1;"))
    other = ptx.build("mov.u32 %r1, 1;", arch="sm_80")
    other.ptx.write_text(other.ptx.read_text().replace("sm_90a", "sm_80"))
    with monkeypatch.context() as patch:
        patch.delattr(program, "translate")
        Simulator(get_arch("sm_80")).load(other)
    assert len(cache.entries()) == 1
    Simulator(SM_90).load(ptx.build("mov.u32 %r1, 2;"))
    assert len(cache.entries()) == 2


def test_a_build_for_another_architecture_is_refused(ptx):
    with pytest.raises(SimulatorError, match="built for sm_80"):
        Simulator(SM_90).load(ptx.build("", arch="sm_80"))


def test_a_null_slot_is_refused(ptx):
    launcher = Simulator(SM_90).load(ptx.build("")).prepare(launch_on([words(1)]))
    with pytest.raises(SimulatorError, match="slot 0 is null"):
        launcher([0], 0)
