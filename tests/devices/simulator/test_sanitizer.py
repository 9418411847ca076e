"""Each check catches a planted fault, and lets the nearest correct kernel through."""

import numpy as np
import pytest

from cutlass_conv.devices.base import Access, Address, Buffer
from cutlass_conv.errors import SimulatorError
from tests.devices.simulator.snippets import words

POISON = 0xFFFFFFFF
LOCAL = ".local .align 16 .b8 frame[32]; mov.u64 %rd1, frame;"
TABLE = ".const .align 4 .b32 table[2] = {5, 6}; .global .align 4 .b32 counter;"
OWN_WORD = "mad.lo.u32 %r1, %t, 4, %s;"


@pytest.mark.parametrize(
    ("body", "good", "bad", "message"),
    [
        ("ld.global.u32 %r1, [%e0+{}];", 0, 4, "global read of 4 bytes at offset 128.*thread 31"),
        ("ld.global.u32 %r1, [%e0+{}];", 0, -4, "global read of 4 bytes at offset -4.*thread 0"),
        ("st.global.u32 [%e0+{}], %t;", 0, 4, "out-of-bounds global write"),
        ("st.u32 [%e0+{}], %t;", 0, 4, "out-of-bounds global write"),
        ("red.global.add.u32 [%e0+{}], 1;", 0, 4, "out-of-bounds global write"),
        ("cp.async.ca.shared.global [%s], [%e0+{}], 4;", 0, 4, "out-of-bounds global read"),
        ("cp.async.ca.shared.global [%s], [%a0+128], 16, {};", 0, 1, "out-of-bounds global read"),
        ("cp.async.ca.shared.global [%s+{}], [%a0], 16;", 112, 128, "out-of-bounds shared write"),
        ("cp.async.ca.shared.global [%s], [%a0], 8, {};", 8, 9, "takes 9 bytes for a copy of 8"),
        (OWN_WORD + "st.shared.u32 [%r1+{}], %t;", 0, 4, "out-of-bounds shared write.*thread 31"),
        (OWN_WORD + "ld.shared.u32 %r2, [%r1+{}];", 0, -4, "out-of-bounds shared read"),
        ("cvta.shared.u64 %rd1, dynamic; ld.u8 %r1, [%rd1+{}];", 127, 128, "bounds shared read"),
        (LOCAL + "st.local.u32 [%rd1+{}], %t;", 28, 32, "out-of-bounds local write"),
        (LOCAL + "cvta.local.u64 %rd2, %rd1; ld.u32 %r1, [%rd2+{}];", 28, 32, "bounds local read"),
        ("ld.param.u32 %r1, [params+{}];", 124, 128, "out-of-bounds param read"),
        ("ld.const.u32 %r1, [table+{}];", 4, 8, "out-of-bounds const read"),
        ("ld.global.u32 %r1, [counter+{}];", 0, 4, "out-of-bounds global read"),
        ("cvta.param.u64 %rd1, params; {};", "ld.u32 %r1, [%rd1]", "st.u32 [%rd1], 1", "read-only"),
        ("ld.global.v2.u32 {{%r1, %r2}}, [%a0+{}];", 8, 4, "misaligned global read"),
        ("mad.wide.u32 %rd1, %t, {}, %a0; st.global.u16 [%rd1], 1;", 2, 3, "misaligned.*thread 1"),
        ("st.shared.v4.u32 [%s+{}], {{%t, %t, %t, %t}};", 16, 8, "misaligned shared write"),
        ("cp.async.cg.shared.global [%s], [%a0+{}], 16, 4;", 16, 4, "misaligned global read"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r1}}, [%s+{}];", 16, 8, "misaligned shared"),
        (LOCAL + "ld.local.u64 %rd2, [%rd1+{}];", 8, 4, "misaligned local read"),
        ("setp.eq.u32 %p1, %t, {}; @%p1 trap;", 32, 7, "trap.*thread 7"),
        ("shfl.sync.idx.b32 %r1, %t, 0, 31, {};", -1, 0xFFFF, "member mask.*thread 16"),
        (
            "setp.eq.u32 %p1, %t, {}; @%p1 ret;"
            "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r1}}, [%s];",
            32,
            31,
            "needs a whole warp",
        ),
    ],
)
def test_a_bad_access_is_reported(ptx, body, good, bad, message):
    ptx(body.format(good), words(32), shared_bytes=128, preamble=TABLE)
    with pytest.raises(SimulatorError, match=message):
        ptx(body.format(bad), words(32), shared_bytes=128, preamble=TABLE)


def test_a_report_says_where(ptx):
    body = "setp.eq.u32 %p1, %b, 2;\n@%p1 st.global.u32 [%e0+8], %t;"
    with pytest.raises(SimulatorError) as caught:
        ptx(body, words(64), grid=(4, 1, 1), threads=64)
    path = ptx.folder / "kernel.ptx"
    line = path.read_text().splitlines().index(body.split("\n")[1]) + 1
    assert str(caught.value) == (
        "snippet: out-of-bounds global write of 4 bytes at offset 256 of buffer 0, which has 256 "
        f"bytes (block (2, 0, 0), thread 62)\n  at line {line} of {path}: "
        "@%p1 st.global.u32 [%e0+8], %t;"
    )


def test_lanes_that_are_switched_off_may_hold_any_address(ptx):
    out = words(5)
    ptx("setp.lt.u32 %p1, %t, 5; @%p1 st.global.u32 [%e0], %t;", out)
    assert out.tolist() == [0, 1, 2, 3, 4]


def test_a_buffer_for_reading_cannot_be_written(ptx):
    data = words(32)
    with pytest.raises(SimulatorError, match="read-only buffer: write"):
        ptx("st.global.u32 [%e0], 1;", data, access=[Access.READ])
    assert not data.any()


def test_overlapping_buffers_keep_what_is_read_and_poison_the_rest(ptx):
    data = words(range(96))
    buffers = (Buffer(0, 0, 384, Access.WRITE), Buffer(0, 128, 128, Access.READ))
    body = "ld.global.u32 %r1, [%e0+128]; add.u32 %r1, %r1, 1; st.global.u32 [%e0+128], %r1;"
    ptx(body, data, buffers=buffers)
    assert data.tolist() == [POISON] * 32 + list(range(33, 65)) + [POISON] * 32


def test_one_instruction_may_span_buffers_but_not_the_gap_between_them(ptx):
    halves = [Buffer(0, 0, 64, Access.READ), Buffer(0, 64, 64, Access.READ)]
    assert ptx("ld.global.u32 %r1, [%e0];", words(32), buffers=halves).global_bytes_read == 128
    halves[0] = Buffer(0, 0, 60, Access.READ)
    with pytest.raises(SimulatorError, match="thread 15"):
        ptx("ld.global.u32 %r1, [%e0];", words(32), buffers=halves)


def test_what_was_never_written_is_nan(ptx):
    skipped, kept, shared, local, register = arrays = [words(32) for _ in range(5)]
    body = f"""{OWN_WORD} ld.shared.u32 %r2, [%r1]; st.global.u32 [%e2], %r2;
        {LOCAL} ld.local.u32 %r3, [%rd1]; st.global.u32 [%e3], %r3; st.global.u32 [%e4], %r4;"""
    ptx(body, *arrays, access=[Access.WRITE] + [Access.UPDATE] * 4, shared_bytes=128)
    assert not kept.any()
    for array in (skipped, shared, local, register):
        assert all(np.isnan(array.view(kind)).all() for kind in ("f2", "f4", "f8"))


@pytest.mark.parametrize(
    ("wait", "arrived"),
    [
        ("", []),
        ("bar.sync 0;", []),
        ("cp.async.wait_group 2;", []),
        ("cp.async.wait_group 1;", [0]),
        ("cp.async.wait_group 0;", [0, 1]),
        ("cp.async.wait_all;", [0, 1, 2]),
    ],
)
def test_a_copy_lands_only_when_it_is_waited_for(ptx, wait, arrived):
    source, out = words(range(96)), words(96)
    offsets = (0, 128, 256)
    body = [
        OWN_WORD,
        *(f"st.shared.u32 [%r1+{i}], 0;" for i in offsets),
        "cp.async.commit_group;".join(
            f"cp.async.ca.shared.global [%r1+{i}], [%e0+{i}], 4;" for i in offsets
        ),
        wait,
        *(f"ld.shared.u32 %r2, [%r1+{i}]; st.global.u32 [%e1+{i}], %r2;" for i in offsets),
    ]
    ptx("".join(body), source, out, shared_bytes=384)
    assert out.tolist() == [i if i // 32 in arrived else POISON for i in range(96)]


def test_a_short_copy_is_filled_with_zeros(ptx):
    source, out = words(range(1, 17), np.uint8), words(np.ones((17, 16)), np.uint8)
    body = """mad.lo.u32 %r1, %t, 16, %s; cp.async.cg.shared.global [%r1], [%a0], 16, %t;
        cp.async.wait_all; ld.shared.v2.u64 {%rd1, %rd2}, [%r1];
        mad.wide.u32 %rd3, %t, 16, %a1; st.global.v2.u64 [%rd3], {%rd1, %rd2};"""
    counters = ptx(body, source, out, threads=17, shared_bytes=512)
    assert (out == np.tril(np.tile(source, (17, 1)), -1)).all()
    assert counters.global_bytes_read == sum(range(17))


@pytest.mark.parametrize(
    ("barrier", "source"),
    [
        # In their own order each warp reads what the first has already written, and in lockstep
        # each lane reads what its neighbour has.
        ("bar.sync 0;", "and.b32 %r2, %t, 31;"),
        ("bar.warp.sync -1;", "xor.b32 %r2, %t, 1;"),
    ],
)
def test_shuffling_shows_a_missing_barrier(ptx, barrier, source):
    def result(between, shuffle):
        out = words(128)
        body = f"""{OWN_WORD} st.shared.u32 [%r1], 7; {between} {source}
            mad.lo.u32 %r2, %r2, 4, %s; ld.shared.u32 %r3, [%r2]; st.global.u32 [%e0], %r3;"""
        ptx(body, out, threads=128, shared_bytes=512, shuffle=shuffle)
        return out.tolist()

    assert result("", None) == [7] * 128
    assert all(result(barrier, seed) == [7] * 128 for seed in range(4))
    assert any(POISON in result("", seed) for seed in range(4))
    assert result("", 3) == result("", 3)


SPIN = "again: ld.acquire.gpu.global.u32 %r1, [%a0]; setp.eq.u32 %p2, %r1, 0; @%p2 bra again;"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("shr.u32 %r1, %t, 5; bar.sync %r1;", "too few threads reach this barrier"),
        ("bar.sync 1, 96;", "too few threads reach this barrier"),
        (
            "setp.eq.u32 %p1, %t, 0; @%p1 bar.sync 0; vote.sync.any.pred %p2, %p1, -1;",
            "other lanes",
        ),
        (SPIN, "waits for something"),
        ("again: atom.cas.b32 %r1, [%a0], 1, 2; setp.eq.u32 %p1, %r1, 0; @%p1 bra again;", "waits"),
        ("setmaxnreg.inc.sync.aligned.u32 40;", "waits for something"),
    ],
)
def test_a_deadlock_is_reported(ptx, body, message):
    with pytest.raises(SimulatorError, match=f"deadlock: .*{message}"):
        ptx(body, words(1), threads=64, grid=(3, 1, 1))


def test_blocks_wait_for_each_other_only_if_the_gpu_holds_them_all(ptx):
    body = f"setp.eq.u32 %p1, %b, 3; @%p1 st.release.gpu.global.u32 [%a0], 1; {SPIN}"
    launch = {"grid": (4, 1, 1), "shared_bytes": 200_000}
    ptx(body, words(1), sm_count=4, **launch)
    with pytest.raises(SimulatorError, match="deadlock"):
        ptx(body, words(1), sm_count=3, **launch)


@pytest.mark.parametrize(
    ("fixed", "name", "good", "bad", "message"),
    [
        ({}, "grid", (1, 1, 1), (0, 1, 1), "the grid"),
        ({}, "grid", (1, 65535, 1), (1, 65536, 1), "the grid"),
        ({}, "grid", (1, 1, 2), (1, 1, 65536), "the grid"),
        ({}, "grid", (2, 1, 1), (2**31, 1, 1), "the grid"),
        ({}, "threads", 1024, 1025, "1025 threads"),
        ({}, "threads", 1, 0, "0 threads"),
        ({"tuning": ".maxntid 64, 1, 1"}, "threads", 64, 65, "allows 1 to 64"),
        ({"tuning": ".reqntid 64"}, "threads", 64, 32, "requires 64"),
        ({"threads": 512}, "registers", 128, 129, "registers exceed"),
        ({"arch": "sm_75"}, "shared_bytes", 65536, 65537, "shared memory"),
        ({"arch": "sm_86"}, "shared_bytes", 101376, 101377, "shared memory"),
        ({"preamble": ".shared .b8 x[1024];"}, "shared_bytes", 231424, 231425, "1024 static"),
        ({}, "preamble", ".shared .b8 x[49152];", ".shared .b8 x[49153];", "48 KiB"),
        ({}, "params", bytes(128), bytes(120), "120 bytes of parameters"),
        ({}, "pointers", (Address(120, 0, 0),), (Address(4, 0, 0),), "misaligned or outside"),
        ({"grid": (18, 8, 1)}, "cluster", (2, 4, 1), (9, 1, 1), "1 to 8 blocks"),
        ({"grid": (6, 1, 1)}, "cluster", (3, 1, 1), (4, 1, 1), "not a multiple"),
        ({"grid": (2, 1, 1), "cluster": (2, 1, 1)}, "arch", "sm_90", "sm_80", "the cluster"),
        (
            {"grid": (2, 1, 1), "tuning": ".reqnctapercluster 2, 1, 1"},
            "cluster",
            (2, 1, 1),
            (1, 1, 1),
            "requires",
        ),
    ],
)
def test_launch_limits(ptx, fixed, name, good, bad, message):
    ptx("", words(1), **fixed, **{name: good})
    with pytest.raises(SimulatorError, match=f"snippet: launch limit exceeded: .*{message}"):
        ptx("", words(1), **fixed, **{name: bad})
