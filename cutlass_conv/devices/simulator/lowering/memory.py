"""Loads, stores, atomics, address conversions and cp.async."""

from __future__ import annotations

from cutlass_conv.devices.simulator.emitter import WINDOW_SHIFT, Emitter, Space, constant
from cutlass_conv.devices.simulator.lowering.rules import (
    ORDERINGS,
    SCOPES,
    Opcode,
    branching,
    counted,
    rule,
)

_CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "wb", "wt", "nc", "L1::no_allocate"),
    *(f"L2::{size}B" for size in (64, 128, 256)),
    *(
        f"{level}::evict_{when}"
        for level in ("L1", "L2")
        for when in ("normal", "unchanged", "first", "last")
    ),
)


def without_hints(opcode: Opcode, operands: list[str]) -> list[str]:
    """The simulator has no caches."""
    opcode.skip(*_CACHE_HINTS)
    return operands[:-1] if opcode.take("L2::cache_hint") else operands


@rule("ld ldu")
def load(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    targets, address = counted(without_hints(opcode, operands), 2)
    opcode.skip("weak", *SCOPES)
    kind, vector = opcode.last(), opcode.take("v2", "v4", "v8") or "v1"
    space, base, offset = code.place(address, opcode.space())
    values = code.results(targets, kind, int(vector[1]))
    code.emit(f"load.{vector}.{kind}", values, [base], offset, space)
    if opcode.take("volatile", "relaxed", "acquire", "cv"):
        code.emit("poll")


@rule("st")
def store(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    address, sources = counted(without_hints(opcode, operands), 2)
    opcode.skip("weak", "volatile", "relaxed", *SCOPES)
    kind, vector = opcode.last(), opcode.take("v2", "v4", "v8") or "v1"
    space, base, offset = code.place(address, opcode.space())
    if opcode.take("release"):
        code.emit("fence")
    values = code.sources(sources, kind, int(vector[1]))
    code.emit(f"store.{vector}.{kind}", [], [*values, base], offset, space)


@rule("atom red")
def atomic(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    operands = ["_"] * (opcode.stem == "red") + without_hints(opcode, operands)
    opcode.skip(*ORDERINGS, *SCOPES)
    target, address, *texts = counted(operands, 4 if "cas" in opcode.modifiers else 3)
    with branching(code):
        space, base, offset = code.place(address, opcode.space())
        kind, opcode.stem = opcode.last(), "atom"
        values = [code.source(text, kind) for text in (texts[0], texts[-1])]
        name = f"{opcode.rest()}.{kind}"
        code.emit(name, [code.result(target, kind)], [base, *values], offset, space)


def _window(space: Space) -> int:
    return (Space.SHARED if space == Space.CLUSTER else space) << WINDOW_SHIFT


@rule("cvta")
def convert_address(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    target, source = counted(operands, 2)
    name, kind = "sub.u64" if opcode.take("to") else "add.u64", opcode.need("u64")
    if (space := opcode.space()) == Space.GENERIC:
        raise NotImplementedError
    window = constant(_window(space), kind)
    code.apply(name, code.source(source, kind), window, into=code.result(target, kind))


@rule("isspacep")
def is_in_space(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    target, source = counted(operands, 2)
    tag = code.apply("shr.u64", code.source(source, "u64"), constant(WINDOW_SHIFT))
    wanted = constant(_window(opcode.space()) >> WINDOW_SHIFT, "u64")
    code.apply("setp.eq.u64", tag, wanted, into=code.result(target, "pred"))


@rule("prefetch prefetchu")
def prefetch(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    """It never faults, and changes nothing that a kernel can see."""
    opcode.skip("L1", "L2", "tensormap", *_CACHE_HINTS)
    code.place(counted(operands, 1)[0], opcode.space())


@rule("cp.async.ca cp.async.cg")
def copy_async(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    target, source, size, *limit = counted(without_hints(opcode, operands), 3, 4)
    if (opcode.space(), opcode.space()) != (Space.SHARED, Space.GLOBAL):
        raise NotImplementedError
    to, origin = code.place(target, Space.SHARED), code.place(source, Space.GLOBAL)
    taken = constant(code.integer(size))
    if limit and getattr(code.scope.find(limit[0].lstrip("! ")), "type", None) == "pred":
        taken = code.apply("selp.u32", constant(0), taken, code.source(limit[0], "pred"))
    elif limit:
        taken = code.source(limit[0], "u32")
    name = f"cp.async.{code.integer(size)}"
    code.emit(name, [], [to.base, origin.base, taken], origin.offset, to.offset % 2**32)


@rule("cp.async.commit_group cp.async.bulk.commit_group")
def commit_group(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    counted(operands, 0)
    code.emit(opcode.rest())


@rule("cp.async.wait_group cp.async.bulk.wait_group")
def wait_group(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    code.emit(opcode.rest(), immediate=code.integer(counted(operands, 1)[0]))


@rule("cp.async.wait_all")
def wait_all(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    counted(operands, 0)
    code.emit("cp.async.commit_group")
    code.emit("cp.async.wait_group")
