"""Control flow, scopes and calls, and what is said of PTX that cannot be run."""

import re

import pytest

from cutlass_conv.devices.simulator.parser import PtxError, literal, parse
from cutlass_conv.errors import SimulatorError
from tests.devices.simulator.snippets import words

MMA = "{%f0, %f1, %f2, %f3}, {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%f0, %f1, %f2, %f3};"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("tex.1d.v4.f32.s32 {%f0}, [t, {%t}];", "instruction tex.1d.v4.f32.s32 is not supported"),
        ("add.s32.bogus %r1, %t, %t;", "instruction add.s32.bogus is not supported"),
        ("add.bogus.f32 %f1, %f1, %f1;", "instruction add.bogus.f32 is not supported"),
        ("prmt.b32.f4e %r1, %t, %t, %t;", "instruction prmt.b32.f4e is not supported"),
        ("ld.mmio.global.u32 %r1, [%a0];", "modifier .mmio of ld.mmio.global.u32 is not supported"),
        ("cvt.rs.f16.f32 %rs1, %f1;", "modifier .rs of cvt.rs.f16.f32 is not supported"),
        ("cvt.s32.f32 %r1, %f1;", "instruction cvt.s32.f32 is not supported"),
        (f"mma.sync.aligned.m16n8k16.col.row.f32.f16.f16.f32 {MMA}", "is not supported"),
        (f"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {MMA}", "should have 2 elements"),
        ("mov.u32 %r1, %clock;", "%clock is neither declared nor a special register"),
        ("call.uni vprintf, ();", "vprintf, which the PTX does not define"),
        (".reg .b128 %q;", "type .b128 is not supported"),
        ("add.s32 %r1, %t;", "2 operands where there should be 3"),
        ("add.s32 %r64, %t, %t;", "%r64 is not a declared register"),
        ("add.s32 %r1, %t, nothing;", "nothing is not declared"),
        ("add.s64 %rd1, %t, %t;", "%t cannot be read as a .u64"),
        ("@%t ret;", "%t cannot be read as a .pred"),
        ("bra nowhere;", "there is no label nowhere"),
        ("ld.global.u32 %r1, %a0;", "should be an address in brackets"),
        ("ld.global.u32 %r1, [%a0;", "malformed PTX"),
        ("ld %r1, [%a0];", "has no type"),
        ("add.s32 %r1, 09, 1;", "malformed PTX"),
        ("mov.b64 {}, %rd1;", "malformed PTX"),
        ("setp.eq.s32;", "malformed PTX"),
        ("#include <x>", "malformed PTX"),
    ],
)
def test_what_cannot_be_run_is_named_with_its_line(ptx, body, message):
    with pytest.raises(SimulatorError, match=f"snippet: .*{re.escape(message)}") as caught:
        ptx(body, words(1))
    assert str(caught.value).endswith(f"kernel.ptx: {body}")


@pytest.mark.parametrize("text", [".entry k() {\nret;", "}", "ret;", ".entry k() { ret }", "\0"])
def test_broken_structure(text):
    with pytest.raises(PtxError, match="malformed PTX"):
        parse(text)


def test_an_unknown_directive_on_the_entry(ptx):
    with pytest.raises(SimulatorError, match=r"directive \.blocksareclusters is not supported"):
        ptx("", tuning=".blocksareclusters")


@pytest.mark.parametrize(
    ("text", "kind", "bits"),
    [
        *(("-1", "u16", 0xFFFF), ("0x10U", "u32", 16), ("010", "u32", 8), ("0b101", "b64", 5)),
        *(("0f3F800000", "f32", 0x3F800000), ("0f3F800000", "f64", 0x3FF << 52)),
        *(("0d3FF0000000000000", "f32", 0x3F800000), ("1.5", "f32", 0x3FC00000)),
        *(("1", "pred", 0xFFFFFFFF), ("name", "u32", None)),
    ],
)
def test_constants(text, kind, bits):
    assert literal(text, kind) == bits


@pytest.mark.parametrize("shuffle", [None, 0])
def test_lanes_loop_for_different_times_and_meet_again(ptx, shuffle):
    body = """add.u32 %r1, %t, 1; mov.u32 %r2, 0;
        step: setp.eq.u32 %p1, %r1, 1; @%p1 bra done;
        add.u32 %r2, %r2, 1; and.b32 %r3, %r1, 1; setp.eq.u32 %p2, %r3, 1; @%p2 bra odd;
        shr.u32 %r1, %r1, 1; bra step;
        done: shfl.sync.bfly.b32 %r4, %r2, 1, 31, -1; st.global.u32 [%e0], %r4; ret;
        odd: mad.lo.u32 %r1, %r1, 3, 1; bra step;"""

    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    out = words(64)
    ptx(body, out, threads=64, shuffle=shuffle)
    assert out.tolist() == [steps((t ^ 1) + 1) for t in range(64)]


def test_a_guarded_write_keeps_the_old_value_across_a_loop(ptx):
    # %r2 is written on the first turn only, so nothing later in the loop may take its place.
    body = """mov.u32 %r1, 0; mov.u32 %r9, 0;
        turn: setp.eq.u32 %p1, %r1, 0; @%p1 add.u32 %r2, %t, 100; add.u32 %r9, %r9, %r2;
        add.u32 %r3, %r1, 1; add.u32 %r4, %r3, 0; mov.u32 %r1, %r4;
        setp.lt.u32 %p2, %r1, 3; @%p2 bra turn; st.global.u32 [%e0], %r9;"""
    out = words(32)
    ptx(body, out)
    assert out.tolist() == [3 * (t + 100) for t in range(32)]


def test_braces_repeat_names_and_comments_hide_code(ptx):
    block = "{ .reg .b32 %r1; mov.u32 %r1, 9; bra skip; trap; skip: add.u32 %r2, %r2, %r1; }"
    out = words(32)
    body = f"mov.u32 %r1, 1; mov.u32 %r2, 0; {block} /* trap;\n */ {block} // trap;\n"
    ptx(body + "add.u32 %r2, %r2, %r1; st.global.u32 [%e0], %r2;", out)
    assert set(out) == {19}


def test_a_branch_table(ptx):
    body = """rem.u32 %r1, %t, 3; table: .branchtargets a, b, c; brx.idx %r1, table;
        b: st.global.u32 [%e0], 20; ret; a: st.global.u32 [%e0], 10; ret;
        c: st.global.u32 [%e0], 30;"""
    out = words(32)
    ptx(body, out)
    assert out.tolist() == [10 + t % 3 * 10 for t in range(32)]


def test_recursion_is_refused(ptx):
    with pytest.raises(SimulatorError, match="recursive call to again"):
        ptx("call again, ();", preamble=".func again() { call again, (); ret; }")
