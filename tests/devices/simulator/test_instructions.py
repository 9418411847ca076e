"""Scalar instructions against Python's exact integers and fractions."""

import itertools
import math
import operator
import random
from fractions import Fraction

import numpy as np
import pytest
import torch

from tests.devices.simulator.snippets import words

REGISTERS = {8: "%rs", 16: "%rs", 32: "%r", 64: "%rd"}


def evaluate(ptx, instruction, widths, rows):
    """The bits of `instruction` on each row. `widths` are the result's and then the sources'."""
    blocks = -(-len(rows) // 32)
    padded = rows + [rows[0]] * (32 * blocks - len(rows))
    arrays = [words(np.zeros(len(padded)), np.uint64)]
    arrays += [
        words(np.array(column, np.uint64), np.uint64) for column in zip(*padded, strict=True)
    ]
    names = [f"{REGISTERS[width]}{i}" for i, width in enumerate(widths)]
    body = [f"mad.wide.u32 %e{i}, %b, 256, %e{i};" for i in range(len(widths))]
    body += [f"ld.global.b{widths[i]} {names[i]}, [%e{i}];" for i in range(1, len(widths))]
    body.append(
        instruction.format(*names) if ";" in instruction else f"{instruction} {', '.join(names)};"
    )
    body.append(f"st.global.b{widths[0]} [%e0], {names[0]};")
    ptx("\n".join(body), *arrays, grid=(blocks, 1, 1))
    return arrays[0][: len(rows)].tolist()


def integer_rows(widths):
    rng = random.Random(0)

    def samples(width):
        top = 2 ** (width - 1)
        edges = [0, 1, 5, width - 1, width, 40, top - 1, top, 2 * top - 1, 2 * top - 7]
        return edges + [rng.getrandbits(width) for _ in range(3)]

    rows = list(itertools.product(*map(samples, widths)))
    return rng.sample(rows, min(len(rows), 1000))


def value(bits, kind):
    width = int(kind[1:])
    bits %= 2**width
    return bits - 2**width if kind[0] == "s" and bits >> (width - 1) else bits


def clamp(number, kind):
    width = int(kind[1:])
    least = -(2 ** (width - 1)) if kind[0] == "s" else 0
    return min(max(number, least), least + 2**width - 1)


def assert_integers(ptx, instruction, kinds, oracle):
    widths = [int(kind[1:]) for kind in kinds]
    rows = integer_rows(widths[1:])
    for row, found in zip(rows, evaluate(ptx, instruction, widths, rows), strict=True):
        expected = oracle(*map(value, row, kinds[1:]))
        assert expected is None or found == expected % 2 ** widths[0], (instruction, row)


@pytest.mark.parametrize("kind", ["u16", "s16", "u32", "s32", "u64", "s64"])
def test_integer_arithmetic(ptx, kind):
    width = int(kind[1:])
    table = {
        **{
            "add": operator.add,
            "sub": operator.sub,
            "mul.lo": operator.mul,
            "min": min,
            "max": max,
        },
        "mul.hi": lambda a, b: a * b >> width,
        # A zero divisor gives any value, but must not stop the host.
        "div": lambda a, b: int(Fraction(a, b)) if b else None,
        "rem": lambda a, b: a - int(Fraction(a, b)) * b if b else None,
    }
    for name, oracle in table.items():
        assert_integers(ptx, f"{name}.{kind}", [kind] * 3, oracle)
    assert_integers(ptx, f"mad.lo.{kind}", [kind] * 4, lambda a, b, c: a * b + c)
    assert_integers(ptx, f"mad.hi.{kind}", [kind] * 4, lambda a, b, c: (a * b >> width) + c)
    assert_integers(ptx, f"sad.{kind}", [kind] * 4, lambda a, b, c: abs(a - b) + c)
    assert_integers(ptx, f"shr.{kind}", [kind, kind, "u32"], lambda a, b: a >> min(b, 64))
    assert_integers(ptx, f"shl.b{width}", [kind, kind, "u32"], lambda a, b: a << min(b, 64))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        compare = f"setp.{name}.{kind} %p1, {{1}}, {{2}}; selp.u32 {{0}}, 1, 0, %p1;"
        assert_integers(ptx, compare, ["u32", kind, kind], getattr(operator, name))
    if width < 64:
        wide = f"{kind[0]}{2 * width}"
        assert_integers(ptx, f"mul.wide.{kind}", [wide, kind, kind], operator.mul)
        assert_integers(
            ptx, f"mad.wide.{kind}", [wide, kind, kind, wide], lambda a, b, c: a * b + c
        )


def field(a, start, length, signed):
    start, length = start & 255, length & 255
    bits = a >> start & (2**length - 1)
    return bits - 2**length if signed and length and bits >> (length - 1) else bits


def insert(a, b, start, length):
    mask = (2 ** (length & 255) - 1) << (start & 255)
    return b & ~mask | a << (start & 255) & mask


def permute(a, b, selectors):
    source = (b << 32 | a).to_bytes(8, "little")
    nibbles = [selectors >> shift & 15 for shift in (0, 4, 8, 12)]
    picked = [source[n] if n < 8 else 255 * (source[n - 8] >> 7) for n in nibbles]
    return int.from_bytes(bytes(picked), "little")


def dot(a, b, c):
    return c + sum(value(a >> shift, "s8") * (b >> shift & 255) for shift in (0, 8, 16, 24))


HALVES = "mov.b64 {{%r10, %r11}}, {1}; mov.b64 {{%r12, %r13}}, {2};"
JOIN = "mov.b64 {0}, {{%r14, %r15}};"
BITS = [
    ("and.b64", "u64 u64 u64", operator.and_),
    ("or.b16", "u16 u16 u16", operator.or_),
    ("xor.b32", "u32 u32 u32", operator.xor),
    ("not.b32", "u32 u32", operator.invert),
    ("cnot.b32", "u32 u32", operator.not_),
    ("neg.s64", "s64 s64", operator.neg),
    ("abs.s16", "s16 s16", abs),
    ("popc.b64", "u32 u64", int.bit_count),
    ("clz.b32", "u32 u32", lambda a: 32 - a.bit_length()),
    ("clz.b64", "u32 u64", lambda a: 64 - a.bit_length()),
    ("brev.b32", "u32 u32", lambda a: int(f"{a:032b}"[::-1], 2)),
    ("bfind.s32", "u32 s32", lambda a: max(a, ~a).bit_length() - 1),
    ("bfind.shiftamt.u32", "u32 u32", lambda a: 32 - a.bit_length() if a else -1),
    ("bfe.u32", "u32 u32 u32 u32", lambda *row: field(*row, False)),
    ("bfe.s32", "s32 s32 u32 u32", lambda *row: field(*row, True)),
    ("bfe.s64", "s64 s64 u32 u32", lambda *row: field(*row, True)),
    ("bfi.b32", "u32 u32 u32 u32 u32", insert),
    ("bfi.b64", "u64 u64 u64 u32 u32", insert),
    ("szext.wrap.s32", "s32 s32 u32", lambda a, b: field(a, 0, b & 31, True)),
    ("bmsk.clamp.b32", "u32 u32 u32", lambda a, b: (2 ** min(b, 32) - 1) << min(a, 32)),
    ("prmt.b32", "u32 u32 u32 u32", permute),
    ("lop3.b32 {}, {}, {}, {}, 0xca;", "u32 u32 u32 u32", lambda a, b, c: a & b | ~a & c),
    ("shf.l.wrap.b32", "u32 u32 u32 u32", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
    ("shf.r.clamp.b32", "u32 u32 u32 u32", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
    ("mul24.lo.s32", "s32 s32 s32", lambda a, b: value(a, "s24") * value(b, "s24")),
    ("add.sat.s32", "s32 s32 s32", lambda a, b: clamp(a + b, "s32")),
    ("min.relu.s32", "s32 s32 s32", lambda a, b: max(min(a, b), 0)),
    ("dp4a.s32.u32", "s32 u32 u32 s32", dot),
    ("slct.u32.s32", "u32 u32 u32 s32", lambda a, b, c: a if c >= 0 else b),
    ("set.lt.u32.s32", "u32 s32 s32", lambda a, b: -(a < b)),
    (
        "cvt.pack.sat.s8.s32.b32",
        "u32 s32 s32 u32",
        lambda a, b, c: c << 16 | clamp(a, "s8") % 256 << 8 | clamp(b, "s8") % 256,
    ),
    (
        "setp.eq.u32 %p3, {3}, 0; setp.lt.or.s32 %p1|%p2, {1}, {2}, !%p3;"
        "selp.u32 {0}, 1, 0, %p1; @%p2 add.u32 {0}, {0}, 2;",
        "u32 s32 s32 u32",
        lambda a, b, c: 3 if c else 1 if a < b else 2,
    ),
    (
        HALVES + "add.cc.u32 %r14, %r10, %r12; addc.u32 %r15, %r11, %r13;" + JOIN,
        "u64 u64 u64",
        operator.add,
    ),
    (
        HALVES + "sub.cc.u32 %r14, %r10, %r12; subc.u32 %r15, %r11, %r13;" + JOIN,
        "u64 u64 u64",
        operator.sub,
    ),
    (
        HALVES + "mad.lo.cc.u32 %r14, %r10, %r11, %r12; madc.hi.u32 %r15, %r10, %r11, %r13;" + JOIN,
        "u64 u64 u64",
        lambda a, b: (a >> 32) * (a % 2**32) + b,
    ),
    (
        "mov.b64 {{%rs1, %rs2, _, %rs4}}, {1}; mov.b64 {0}, {{%rs4, %rs1, 7, %rs2}};",
        "u64 u64",
        lambda a: a >> 48 | a % 2**16 << 16 | 7 << 32 | a >> 16 << 48,
    ),
    ("ld.global.s8 {0}, [%e1];", "s64 s8", int),
    ("ld.global.u32 {0}, [%e1];", "u64 u32", int),
    ("cvt.s64.s32", "s64 u64", lambda a: value(a, "s32")),
]


@pytest.mark.parametrize(
    ("instruction", "kinds", "oracle"), BITS, ids=[row[0][:40] for row in BITS]
)
def test_bit_instructions(ptx, instruction, kinds, oracle):
    assert_integers(ptx, instruction, kinds.split(), oracle)


INTEGERS = [f"{sign}{width}" for sign in "us" for width in (8, 16, 32, 64)]


@pytest.mark.parametrize("to", INTEGERS)
def test_integer_conversions(ptx, to):
    for origin in INTEGERS:
        assert_integers(ptx, f"cvt.{to}.{origin}", [to, origin], int)
        extremes = [clamp(n, origin) for n in (-(2**64), 2**64)]
        if any(clamp(n, to) != n for n in extremes):
            assert_integers(ptx, f"cvt.sat.{to}.{origin}", [to, origin], lambda a: clamp(a, to))


FORMATS = {"f16": torch.half, "bf16": torch.bfloat16, "f32": torch.float, "f64": torch.double}
MODES = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def width_of(kind):
    return int(kind.lstrip("bfsu"))


def decode(bits, kind):
    raw = np.array(bits, np.uint64).astype(f"i{width_of(kind) // 8}")
    return torch.from_numpy(raw).view(FORMATS[kind]).double().tolist()


def rounded(exact, kind, mode="rn"):
    """A fraction, rounded once."""
    info, size = torch.finfo(FORMATS[kind]), abs(exact)
    power = Fraction(2) ** (size.numerator.bit_length() - size.denominator.bit_length())
    step = max(power / 2 if power > size else power, Fraction(info.tiny)) * Fraction(info.eps)
    result = MODES[mode](exact / step) * step
    if abs(result) <= info.max:
        return float(result)
    stops = mode == "rz" or mode == ("rm" if exact > 0 else "rp")
    return (info.max if stops else math.inf) * (1 if exact > 0 else -1)


def float_rows(kind, count):
    """Finite values: of any size, near one, and with few digits, so that some results tie."""
    rng, width = random.Random(1), width_of(kind)
    digits = round(-math.log2(torch.finfo(FORMATS[kind]).eps))

    def sample():
        bits = rng.getrandbits(width)
        if rng.random() < 0.7:
            exponent = 2 ** (width - digits - 2) + rng.randint(-14, 14)
            bits = bits >> (width - 1) << (width - 1) | exponent << digits | bits % 2**digits
        bits &= -1 << rng.choice([0, rng.randint(0, digits)])
        return bits | rng.choice([0, 0, 0, 1])

    pool = [sample() for _ in range(300 * count)] + [1, 2**digits - 1, 2**digits]
    pool = [
        bits for bits, x in zip(pool, decode(pool, kind), strict=True) if math.isfinite(x) and x
    ]
    return list(zip(*(rng.sample(pool, len(pool))[-250:] for _ in range(count)), strict=True))


def assert_rounds(ptx, instruction, to, origin, count, oracle, mode):
    rows = float_rows(origin, count)
    found = evaluate(ptx, instruction, [width_of(to)] + [width_of(origin)] * count, rows)
    columns = [map(Fraction, decode(column, origin)) for column in zip(*rows, strict=True)]
    expected = [rounded(exact, to, mode) for exact in map(oracle, *columns)]
    assert decode(found, to) == expected, instruction


@pytest.mark.parametrize(
    ("kind", "mode"), [*itertools.product(("f32", "f64"), MODES), ("f16", "rn"), ("bf16", "rn")]
)
def test_float_arithmetic_rounds_once(ptx, kind, mode):
    table = [("add", 2, operator.add), ("sub", 2, operator.sub), ("mul", 2, operator.mul)]
    table.append(("fma", 3, lambda a, b, c: a * b + c))
    if kind in ("f32", "f64"):
        table += [("div", 2, operator.truediv), ("rcp", 1, lambda a: 1 / a)]
    for name, count, oracle in table:
        assert_rounds(ptx, f"{name}.{mode}.{kind}", kind, kind, count, oracle, mode)


@pytest.mark.parametrize("mode", MODES)
def test_float_conversions_round_once(ptx, mode):
    for to, origin in itertools.permutations(FORMATS, 2):
        modifier = f".{mode}" * (width_of(to) <= width_of(origin))
        assert_rounds(ptx, f"cvt{modifier}.{to}.{origin}", to, origin, 1, Fraction, mode)
    for kind in FORMATS:
        assert_rounds(ptx, f"cvt.{mode}i.{kind}.{kind}", kind, kind, 1, MODES[mode], mode)
        for integer in ("s16", "u32", "s32") + ("u64", "s64") * (kind != "bf16"):
            widths = [width_of(kind), width_of(integer)]
            rows = integer_rows(widths[1:])
            found = evaluate(ptx, f"cvt.{mode}.{kind}.{integer}", widths, rows)
            assert decode(found, kind) == [rounded(value(a, integer), kind, mode) for (a,) in rows]

            rows = float_rows(kind, 1)
            found = evaluate(ptx, f"cvt.{mode}i.{integer}.{kind}", widths[::-1], rows)
            expected = [clamp(MODES[mode](x), integer) for x in decode([a for (a,) in rows], kind)]
            assert [value(bits, integer) for bits in found] == expected


@pytest.mark.parametrize(
    ("name", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)]
)
def test_eight_bit_floats_match_torch(ptx, name, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    widened = evaluate(ptx, f"cvt.rn.f16x2.{name}x2", [32, 16], [(c << 8,) for c in range(256)])
    found = torch.tensor(decode([bits >> 16 for bits in widened], "f16"))
    torch.testing.assert_close(found, codes.view(dtype).float(), rtol=0, atol=0, equal_nan=True)

    grid = found[found.isfinite()].sort().values
    middles = (grid[1:] + grid[:-1]) / 2
    values = torch.cat(
        [grid, middles, middles * 1.0001, middles * 0.9999, grid[[0, -1]] * math.inf]
    )
    rows = [(0, bits % 2**32) for bits in values.view(torch.int32).tolist()]
    expected = values.clamp(grid[0], grid[-1]).to(dtype).view(torch.uint8).tolist()
    assert evaluate(ptx, f"cvt.rn.satfinite.{name}x2.f32", [16, 32, 32], rows) == expected


ONE, TWO, MINUS, INF, NAN = 0x3F800000, 0x40000000, 0x80000000, 0x7F800000, 0x7FC00000


@pytest.mark.parametrize(
    ("instruction", "widths", "row", "expected"),
    [
        ("add.f32", [32] * 3, (1, 1), 2),
        ("add.ftz.f32", [32] * 3, (1, 1), 0),
        ("mul.ftz.f32", [32] * 3, (MINUS | 0x800000, 0x3F000000), MINUS),
        ("add.sat.f32", [32] * 3, (ONE, ONE), ONE),
        ("cvt.sat.f32.f32", [32] * 2, (NAN,), 0),
        ("min.f32", [32] * 3, (NAN, ONE), ONE),
        ("max.f32", [32] * 3, (ONE, NAN), ONE),
        ("min.f32", [32] * 3, (0, MINUS), MINUS),
        ("max.f32", [32] * 3, (MINUS, 0), 0),
        ("max.NaN.f32", [32] * 3, (ONE, NAN), NAN),
        ("copysign.f32", [32] * 3, (MINUS, TWO), MINUS | TWO),
        ("sqrt.rp.f32", [32] * 2, (TWO,), 0x3FB504F4),
        ("sqrt.rn.f32", [32] * 2, (TWO,), 0x3FB504F3),
        ("div.approx.f32", [32] * 3, (0x7F000000, 0x7F000000), 0),
        ("set.ne.u32.f32", [32] * 3, (NAN, ONE), 0),
        ("set.ltu.f32.f32", [32] * 3, (NAN, ONE), ONE),
        ("set.eq.ftz.u32.f32", [32] * 3, (1, 0), 0xFFFFFFFF),
        ("set.gt.f16x2.f16x2", [32] * 3, (0x40003C00, 0x3C004000), 0x3C000000),
        ("cvt.rzi.s32.f32", [32] * 2, (NAN,), 0),
        ("cvt.rzi.s32.f32", [32] * 2, (INF,), 0x7FFFFFFF),
        ("cvt.rn.f16.f32", [16, 32], (0xFFFFFFFF,), 0x7FFF),
        ("cvt.rn.bf16.f32", [16, 32], (0xFFFFFFFF,), 0x7FFF),
        ("cvt.rz.f16.f32", [16, 32], (INF,), 0x7C00),
        ("cvt.rn.satfinite.f16.f32", [16, 32], (INF,), 0x7BFF),
        ("cvt.rn.f16x2.f32", [32] * 3, (ONE, TWO), 0x3C004000),
        ("cvt.rn.relu.bf16x2.f32", [32] * 3, (MINUS | ONE, TWO), 0x4000),
        ("cvt.rna.tf32.f32", [32] * 2, (ONE + 0x1000,), ONE + 0x2000),
        ("cvt.rn.tf32.f32", [32] * 2, (ONE + 0x1000,), ONE),
        ("cvt.rn.tf32.f32", [32] * 2, (ONE + 0x3000,), ONE + 0x4000),
        ("cvt.rz.tf32.f32", [32] * 2, (ONE + 0x1FFF,), ONE),
        ("cvt.rn.satfinite.tf32.f32", [32] * 2, (INF,), 0x7F7FE000),
        ("add.f16x2", [32] * 3, (0x3C004000, 0x3C003C00), 0x40004200),
        ("fma.rn.relu.bf16x2", [32] * 4, (0xBF804000, 0x3F804000, 0), 0x4080),
        # 17 * 25 lies halfway between two values, so an addend far below it decides.
        ("fma.rn.bf16", [16] * 4, (0x4188, 0x41C8, 0x8001), 0x43D4),
        ("fma.rn.bf16", [16] * 4, (0x4188, 0x41C8, 0x0001), 0x43D5),
        ("mul.f32x2", [64] * 3, (TWO << 32 | ONE, TWO << 32 | TWO), 0x40800000 << 32 | TWO),
    ],
)
def test_float_special_cases(ptx, instruction, widths, row, expected):
    assert evaluate(ptx, instruction, widths, [row]) == [expected]
