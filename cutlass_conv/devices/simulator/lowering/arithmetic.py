"""Moves, comparisons and arithmetic whose modifiers take more than one operation."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from cutlass_conv.devices.simulator.emitter import Emitter, Value, constant, elements
from cutlass_conv.devices.simulator.lowering.rules import Opcode, counted, lanewise, rule
from cutlass_conv.devices.simulator.parser import PtxError, bits_of

ROUNDINGS = ("rn", "rz", "rm", "rp")
HALVES = ("f16", "bf16")
FLOATS = (*HALVES, "f32", "f64")


@contextmanager
def rounding(code: Emitter, mode: str | None) -> Iterator[None]:
    if mode in (None, "rn"):
        yield
        return
    code.emit(f"rounding.{mode}")
    yield
    code.emit("rounding.rn")


def unpack(code: Emitter, value: Value, bits: int, count: int) -> list[Value]:
    if count == 1:
        return [value]
    halves = (code.apply(f"{half}.b{bits}", value) for half in ("low", "high"))
    return [part for half in halves for part in unpack(code, half, bits // 2, count // 2)]


def pack(code: Emitter, parts: list[Value], bits: int, into: Value | None = None) -> Value:
    if len(parts) == 1:
        return parts[0] if into is None else code.apply(f"mov.b{max(bits, 32)}", *parts, into=into)
    middle = len(parts) // 2
    halves = (pack(code, half, bits // 2) for half in (parts[:middle], parts[middle:]))
    return code.apply(f"pack.b{bits}", *halves, into=into)


@rule("mov")
def move(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    target, source = counted(operands, 2)
    count = len(parts := elements(target if target[0] == "{" else source))
    if "{" not in target + source:
        return lanewise(code, opcode, operands)
    whole = opcode.need("b16", "b32", "b64")
    bits = bits_of(whole)
    if count not in (1, 2, 4):
        raise PtxError(f"malformed PTX: a vector of {count} elements")
    part = f"b{bits // count}"
    if source[0] == "{":
        pack(code, code.sources(source, part, count), bits, code.result(target, whole))
        return
    for text, value in zip(
        parts, unpack(code, code.source(source, whole), bits, count), strict=True
    ):
        pack(code, [value], bits // count, code.result(text, part))


@rule("add sub mul mad fma div rcp sqrt rsqrt abs neg min max ex2 lg2 sin cos tanh addc subc madc")
def arithmetic(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    if "cc" in opcode.modifiers or opcode.stem in ("addc", "subc", "madc"):
        _with_carry(code, opcode, operands)
    elif opcode.modifiers and opcode.modifiers[-1].removesuffix("x2") in FLOATS:
        _floating(code, opcode, operands)
    else:
        lanewise(code, opcode, operands)


def _floating(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    whole = opcode.last()
    element, bits = whole.removesuffix("x2"), bits_of(whole)
    count, is_half = bits // bits_of(element), element in HALVES
    mode = opcode.take("rn") if is_half else opcode.take(*ROUNDINGS)
    flushes, saturates, rectifies = opcode.take("ftz"), opcode.take("sat"), opcode.take("relu")
    working = "f32" if is_half else element
    name = f"{opcode.rest()}.{working}"
    if is_half and name == "fma.f32":
        name = "fma.odd.f32"
    target, *texts = counted(operands, len(code.signature(name)))
    columns = [unpack(code, code.source(text, whole), bits, count) for text in texts]
    steps = [name] + [f"saturate.{working}"] * bool(saturates) + ["relu.f32"] * bool(rectifies)
    steps += [f"narrow.rn.{element}"] * is_half + [f"flush.{element}"] * bool(flushes)
    into, parts = code.result(target, whole), []
    for sources in zip(*columns, strict=True):
        values = [to_working(code, value, element, bool(flushes)) for value in sources]
        with rounding(code, mode):
            parts.append(chain(code, steps, values, into if count == 1 else None))
    if count > 1:
        pack(code, parts, bits, into)


def to_working(code: Emitter, value: Value, element: str, flushes: bool) -> Value:
    steps = [f"flush.{element}"] * flushes + [f"widen.{element}"] * (element in HALVES)
    return chain(code, steps, [value])


def chain(code: Emitter, steps: list[str], values: list[Value], into: Value | None = None) -> Value:
    """Feed each operation the result of the one before."""
    for place, step in enumerate(steps, 1):
        values = [code.apply(step, *values, into=into if place == len(steps) else None)]
    return values[0]


def _with_carry(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    kind, stem = opcode.last(), opcode.stem.removesuffix("c")
    target, *texts = counted(operands, 4 if stem == "mad" else 3)
    values = [code.source(text, kind) for text in texts]
    if stem == "mad":
        product = code.apply(f"mul.{opcode.need('lo', 'hi')}.{kind}", *values[:2])
        stem, values = "add", [product, values[2]]
    values.append(code.carry if opcode.stem.endswith("c") else constant(0))
    total = code.apply(f"carried.{stem}.{kind}", *values)
    if opcode.take("cc"):
        code.apply(f"carry.{stem}.{kind}", *values, into=code.carry)
    code.apply(f"mov.{kind}", total, into=code.result(target, kind))


@rule("setp")
def set_predicate(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    target = counted(operands, 3, 4)[0]
    if len(opcode.modifiers) == 2 and "f16" not in opcode.modifiers[1] and "|" not in target:
        return lanewise(code, opcode, operands)
    outcomes = _compare(code, opcode, operands, complement=True)
    for text, outcome in zip(target.split("|"), outcomes, strict=False):
        code.apply("mov.pred", outcome, into=code.result(text.strip(), "pred"))


@rule("set")
def set_value(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    if len(opcode.modifiers) < 3:
        raise NotImplementedError
    whole = opcode.modifiers.pop(-2)
    outcomes = _compare(code, opcode, operands, complement=False)
    ones = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}
    true = constant(ones.get(whole.removesuffix("x2"), -1))
    parts = [code.apply("selp.b32", true, constant(0), outcome) for outcome in outcomes]
    pack(code, parts, bits_of(whole), code.result(operands[0], whole))


def _compare(code: Emitter, opcode: Opcode, operands: list[str], complement: bool) -> list[Value]:
    """One outcome for each half of a packed type; else the outcome, then perhaps its complement."""
    whole, logic, flushes = opcode.last(), opcode.take("and", "or", "xor"), opcode.take("ftz")
    element, bits = whole.removesuffix("x2"), bits_of(whole)
    name = f"setp.{opcode.last()}.{'f32' if element in HALVES else element}"
    counted(operands, 4 if logic else 3)
    count = bits // bits_of(element)
    columns = [unpack(code, code.source(text, whole), bits, count) for text in operands[1:3]]
    outcomes = [
        code.apply(name, *(to_working(code, value, element, bool(flushes)) for value in pair))
        for pair in zip(*columns, strict=True)
    ]
    if complement and count == 1:
        outcomes.append(code.apply("not.pred", outcomes[0]))
    if logic:
        other = code.source(operands[3], "pred")
        outcomes = [code.apply(f"{logic}.pred", outcome, other) for outcome in outcomes]
    return outcomes


@rule("slct")
def select_by_sign(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    tested, kind = opcode.last(), opcode.last()
    target, first, second, test = counted(operands, 4)
    value = to_working(code, code.source(test, tested), tested, bool(opcode.take("ftz")))
    choice = code.apply(f"setp.ge.{tested}", value, constant(0))
    values = (code.source(first, kind), code.source(second, kind), choice)
    code.apply(f"selp.{kind}", *values, into=code.result(target, kind))
