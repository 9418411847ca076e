"""cvt, as a chain of steps from one type to the other."""

from __future__ import annotations

from cutlass_conv.devices.simulator.emitter import Emitter, Value, constant
from cutlass_conv.devices.simulator.lowering.arithmetic import (
    HALVES,
    ROUNDINGS,
    chain,
    pack,
    rounding,
    unpack,
)
from cutlass_conv.devices.simulator.lowering.rules import Opcode, counted, lanewise, rule
from cutlass_conv.devices.simulator.parser import bits_of

_BYTES = ("e4m3", "e5m2")
# The largest finite value of each format that .satfinite may name, as the bits of an f32.
_LARGEST = {"f16": 0x477FE000, "bf16": 0x7F7F0000, "tf32": 0x7F7FE000}

rule("cvt.pack")(lanewise)


@rule("cvt")
def convert(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    # cuda_bf16.h and others put .satfinite and .relu after the types.
    finite, rectifies = opcode.take("satfinite"), opcode.take("relu")
    source, target = opcode.last(), opcode.last()
    source_bits, target_bits = _bits(source), _bits(target)
    into = code.result(counted(operands, 2, 3)[0], f"b{target_bits}")
    count = 2 if target.endswith("x2") else 1
    if source.endswith("x2"):
        whole = code.source(counted(operands, 2)[1], f"b{source_bits}")
        values = unpack(code, whole, source_bits, count)
    else:  # the first source goes into the upper half
        values = [code.source(text, source) for text in counted(operands, 1 + count)[:0:-1]]
    source, target = source.removesuffix("x2"), target.removesuffix("x2")
    if (target in _BYTES) > bool(finite) or (finite and target not in (*_BYTES, *_LARGEST)):
        raise NotImplementedError

    mode = opcode.take(*ROUNDINGS, "rna")
    before, after = _steps(opcode, source, target, mode)
    before += ["relu.f32"] * bool(rectifies)
    parts: list[Value] = []
    for value in values:
        # A format that the host lacks has an operation for each mode instead.
        with rounding(code, mode if target in ("f32", "f64") else None):
            value = chain(code, before, [value])
            if finite and target in _LARGEST:
                value = code.apply("limit.f32", value, constant(_LARGEST[target]))
            parts.append(chain(code, after, [value], into if count == 1 else None))
    if count > 1:
        pack(code, parts, target_bits, into)


def _steps(
    opcode: Opcode, source: str, target: str, mode: str | None
) -> tuple[list[str], list[str]]:
    """The steps to a working type, and those from there on, of which there is at least one."""
    flushes, saturates = opcode.take("ftz"), opcode.take("sat")
    before = ["flush.f32"] * bool(flushes and source == "f32")
    if source in (*HALVES, *_BYTES):
        before, source = [f"widen.{source}"], "f32"
    if source[0] == "f" and (whole := opcode.take("rni", "rzi", "rmi", "rpi")):
        before.append(f"round.{whole}.{source}")
    elif source[0] == "f" and target[0] in "su":
        raise NotImplementedError

    if target[0] in "su":
        if saturates and source[0] != "f":
            wide = f"{source[0]}64"
            return [f"convert.{wide}.{source}"], [f"clamp.{target}.{wide}"]
        return before, [f"convert.{target}.{source}"]
    if target in ("f32", "f64"):
        after = [f"convert.{target}.{source}"] + [f"saturate.{target}"] * bool(saturates)
        return before, after + ["flush.f32"] * bool(flushes and target == "f32")
    if source != "f32":
        if target == "bf16" and source in ("s64", "u64"):
            raise NotImplementedError  # by way of an f64 it would round twice
        before += [f"convert.f64.{source}", "narrow.odd.f32"]
    return before + ["saturate.f32"] * bool(saturates), [f"narrow.{mode or 'rn'}.{target}"]


def _bits(type_name: str) -> int:
    return 16 if type_name.removesuffix("x2") in _BYTES else bits_of(type_name)
