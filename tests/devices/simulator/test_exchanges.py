"""Instructions in which threads act together."""

import numpy as np
import pytest

from tests.devices.simulator.snippets import words

LANES = range(32)


def per_thread(ptx, body, threads=32, **options):
    """%r1 of each thread, which must not depend on the order in which they run."""
    results = []
    for shuffle in (None, 1, 2):
        out = words(threads)
        ptx(body + "st.global.u32 [%e0], %r1;", out, threads=threads, shuffle=shuffle, **options)
        results.append(out.view(np.int32).tolist())
    assert results[0] == results[1] == results[2]
    return results[0]


ODD = "and.b32 %r2, %t, 1; setp.eq.u32 %p1, %r2, 1;"
HALF = "and.b32 %r3, %t, 16; shl.b32 %r3, 0xffff, %r3;"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.up.b32 %r1, %t, 3, 0, -1;", lambda t: t - 3 if t >= 3 else t),
        ("shfl.sync.up.b32 %r1, %t, 3, 0x1800, -1;", lambda t: t - 3 if t % 8 >= 3 else t),
        ("shfl.sync.down.b32 %r1, %t, 3, 0x181f, -1;", lambda t: t + 3 if t % 8 < 5 else t),
        ("shfl.sync.idx.b32 %r1, %t, 9, 0x181f, -1;", lambda t: t // 8 * 8 + 1),
        ("mov.u32 %r1, %t; shfl.sync.bfly.b32 %r1, %r1, 5, 31, -1;", lambda t: t ^ 5),
        ("shfl.sync.down.b32 %r2|%p1, %t, 4, 31, -1; selp.u32 %r1, 1, 0, %p1;", lambda t: t < 28),
        (ODD + "vote.sync.ballot.b32 %r1, !%p1, -1;", lambda t: 0x55555555),
        (
            ODD + "mov.u32 %r1, 0; @%p1 vote.sync.ballot.b32 %r1, %p1, 0xaaaaaaaa;",
            lambda t: t % 2 * -0x55555556,
        ),
        (
            HALF
            + "setp.lt.u32 %p1, %t, 20; vote.sync.all.pred %p2, %p1, %r3; selp.u32 %r1, 1, 0, %p2;",
            lambda t: t < 16,
        ),
        (
            HALF
            + "setp.eq.u32 %p1, %t, 20; vote.sync.any.pred %p2, %p1, %r3; selp.u32 %r1, 1, 0, %p2;",
            lambda t: t >= 16,
        ),
        (HALF + "redux.sync.add.u32 %r1, %t, %r3;", lambda t: 120 if t < 16 else 376),
        ("sub.s32 %r2, %t, 9; redux.sync.min.s32 %r1, %r2, -1;", lambda t: -9),
        ("sub.s32 %r2, %t, 9; redux.sync.max.u32 %r1, %r2, -1;", lambda t: -1),
        (
            "elect.sync _|%p1, -1; selp.u32 %r2, 1, 0, %p1; redux.sync.add.u32 %r1, %r2, -1;",
            lambda t: 1,
        ),
        ("mov.u32 %r2, %lanemask_le; popc.b32 %r1, %r2;", lambda t: t + 1),
    ],
)
def test_within_a_warp(ptx, body, expected):
    assert per_thread(ptx, body) == [expected(t) for t in LANES]


def test_barriers_that_count_votes(ptx):
    vote = "setp.lt.u32 %p1, %t, 45;"
    assert set(per_thread(ptx, vote + "bar.red.popc.u32 %r1, 0, %p1;", 80)) == {45}
    for logic, outcome in (("and", 0), ("or", 1)):
        body = vote + f"bar.red.{logic}.pred %p2, 3, !%p1; selp.u32 %r1, 1, 0, %p2;"
        assert set(per_thread(ptx, body, 80)) == {outcome}


def test_threads_that_have_exited_do_not_hold_up_a_barrier(ptx):
    body = """setp.ge.u32 %p1, %t, 40; @%p1 ret; setp.eq.u32 %p2, %t, 39;
        @%p2 st.shared.u32 [%s], 6; bar.sync 0; ld.shared.u32 %r1, [%s];"""
    assert per_thread(ptx, body, 96, shared_bytes=4) == [6] * 40 + [0] * 56


def test_a_named_barrier_joins_a_producer_and_a_consumer(ptx):
    body = """mov.u32 %r1, 0; shr.u32 %r2, %t, 5; setp.eq.u32 %p1, %r2, 2; setp.eq.u32 %p2, %r2, 0;
        @%p1 st.shared.u32 [%s], 8; @%p1 bar.arrive 5, 64;
        @%p2 bar.sync 5, 64; @%p2 ld.shared.u32 %r1, [%s];"""
    assert per_thread(ptx, body, 96, shared_bytes=4) == [8] * 32 + [0] * 64


@pytest.mark.parametrize(
    ("operation", "dtype", "first", "last"),
    [
        ("red.global.add.u32 [%a0], %t;", np.uint32, 4, 500),
        ("red.add.u64 [%a0], 0x100000000;", np.uint64, 1, 2**37 + 1),
        ("sub.s32 %r1, %t, 9; red.global.min.s32 [%a0], %r1;", np.int32, 0, -9),
        ("red.global.inc.u32 [%a0], 4;", np.uint32, 0, 2),
        ("red.global.dec.u32 [%a0], 4;", np.uint32, 0, 3),
        ("red.global.xor.b32 [%a0], %t;", np.uint32, 5, 5),
        ("atom.global.cas.b32 %r1, [%a0], 3, 8;", np.uint32, 3, 8),
        ("atom.global.cas.b32 %r1, [%a0], 3, 8;", np.uint32, 4, 4),
        ("red.global.add.f32 [%a0], 0.25;", np.float32, 1, 9),
        ("red.global.add.f64 [%a0], 0.25;", np.float64, 1, 9),
        ("mov.b16 %rs1, 0x3c00; red.global.add.noftz.f16 [%a0], %rs1;", np.float16, 1, 33),
    ],
)
def test_atomics(ptx, operation, dtype, first, last):
    cell = words([first], dtype)
    ptx(operation, cell)
    assert cell[0] == last


def test_a_lock_that_lanes_of_one_warp_compete_for(ptx):
    body = """take: atom.acquire.gpu.global.cas.b32 %r1, [%a0], 0, 1; setp.ne.u32 %p1, %r1, 0;
        @%p1 bra take; ld.global.u32 %r2, [%a0+4]; add.u32 %r2, %r2, 1; st.global.u32 [%a0+4], %r2;
        st.release.gpu.global.u32 [%a0], 0;"""
    state = words(2)
    ptx(body, state, threads=64, grid=(40, 1, 1))
    assert state.tolist() == [0, 64 * 40]


def test_tf32_products_ignore_the_low_bits(ptx):
    body = """mov.b32 %r1, 0x3f803fff; mov.b32 %r2, 0x3f801fff; mov.f32 %f9, 0f00000000;
        mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%f0, %f1, %f2, %f3},
        {%r1, %r1, %r1, %r1}, {%r2, %r2}, {%f9, %f9, %f9, %f9}; st.global.f32 [%e0], %f3;"""
    out = words(32, np.float32)
    assert ptx(body, out).tensor_macs == 16 * 8 * 8
    assert set(out) == {8 * (1 + 2**-10)}


@pytest.mark.parametrize(
    ("shape", "types", "a", "b", "c", "d"),
    [
        ("m16n8k32", "s32.s8.s8.s32", 0xFF, 0x02, 0, -64),
        ("m16n8k32", "s32.u8.s8.s32", 0xFF, 0xFE, 0, -64 * 255),
        ("m16n8k32", "s32.s8.s8.s32", 1, 1, 2**31 - 1, 31 - 2**31),
        ("m16n8k32", "satfinite.s32.s8.s8.s32", 1, 1, 2**31 - 1, 2**31 - 1),
        ("m8n8k16", "s32.s8.s8.s32", 0x80, 0x80, 1, 2**18 + 1),
        ("m16n8k32", "f32.e5m2.e5m2.f32", 0x3C, 0x40, 0, 0x42800000),
    ],
)
def test_products_of_bytes(ptx, shape, types, a, b, c, d):
    sums, left, right = (4, 4, 2) if shape == "m16n8k32" else (2, 1, 1)
    lists = [["%r1", "%r5", "%r6", "%r7"][:sums], ["%r2"] * left, ["%r3"] * right, ["%r4"] * sums]
    operands = ", ".join("{" + ", ".join(names) + "}" for names in lists)
    body = f"""mov.b32 %r2, {a * 0x01010101}; mov.b32 %r3, {b * 0x01010101}; mov.b32 %r4, {c};
        mma.sync.aligned.{shape}.row.col.{types} {operands};"""
    assert set(per_thread(ptx, body)) == {d}
