"""Filling in a kernel's parameter struct, by the names of its fields.

| Field | Value |
|---|---|
| a struct | a dict with exactly its fields' names, or an object with such attributes |
| an array | a sequence of its length |
| a pointer; a `TensorMap` | a `Buffer`; a `Mapped` |
| an enumeration | an `Enum` member of the same name: `LEAKY_RELU` for `kLeakyRelu` |
| a `Divisor` | its value |
| any | None, for zeros |
"""

from __future__ import annotations

import ctypes
import operator
import struct
from collections.abc import Callable, Mapping
from enum import Enum
from functools import lru_cache
from typing import Any

from cutlass_conv.devices.base import Buffer
from cutlass_conv.generator.structs import POINTER, Layout
from cutlass_conv.planning.plan import Fields, Mapped
from cutlass_conv.problem import ceil_div

# Takes a value, the bytes, an offset in them, and a list that gets each buffer with its offset.
Filler = Callable[[Any, bytearray, int, list[tuple[int, Buffer]]], None]


class _Mismatch(TypeError):
    """Its text starts with the path of a field, which grows as it passes outwards."""


def divisor(value: int) -> Fields:
    """Rounding 2^shift / value up errs by too little to change any quotient below 2^31."""
    shift = 31 + (value - 1).bit_length()
    return {"value": value, "multiplier": ceil_div(1 << shift, value), "shift": shift}


def filler_of(layout: Layout) -> Filler:
    """It leaves pointers and tensor maps as they are, and raises TypeError for any mismatch.

    A new image size fills in a hundred structs, so all that can be is worked out here.
    """
    if layout.code == POINTER or layout.name == "TensorMap":
        kind = Buffer if layout.code else Mapped

        def note(value: Any, _: bytearray, offset: int, buffers: list) -> None:
            if type(value) is not kind:
                raise _Mismatch(f" is a {layout.name}, but got {value!r}")
            buffers.append((offset, value))

        return note
    if layout.code:
        return lambda value, out, at, _: struct.pack_into(
            layout.code, out, at, _number(layout, value)
        )
    fill = _members_filler(layout)

    def pack(value: Any) -> bytearray:
        if layout.name == "Divisor":
            given = divisor(value)
        else:
            given = {
                name: getattr(value, name)
                for name in map(str, layout.members)
                if hasattr(value, name)
            }
        fill(given, out := bytearray(layout.size), 0, [])
        return out

    def fill_any(value: Any, out: bytearray, offset: int, buffers: list) -> None:
        if type(value) is dict:
            fill(value, out, offset, buffers)
        elif layout.name == "array":
            fill(dict(enumerate(value)), out, offset, buffers)
        else:
            out[offset : offset + layout.size] = _packed(pack, value)

    return fill_any


@lru_cache(maxsize=4096, typed=True)
def _packed(pack: Callable[[Any], bytearray], value: Any) -> bytearray:
    """Of a divisor or an object, which holds only numbers and mostly comes again."""
    return pack(value)


def _members_filler(layout: Layout) -> Filler:
    """The integers are packed at once, and then the other members between them."""
    integers, others, codes, end = [], [], "=", 0
    for name, (start, member) in layout.members.items():
        if member.code in ("i", "q", "Q") and not member.enumerators:
            integers.append(name)
            codes, end = f"{codes}{start - end}x{member.code}", start + member.size
        else:
            others.append((name, start, filler_of(member)))
    pack, names = struct.Struct(codes).pack_into, layout.members.keys()

    def fill(given: Mapping, out: bytearray, offset: int, buffers: list) -> None:
        if given.keys() != names:
            raise _Mismatch(f" has missing or unknown fields: {given.keys() ^ names}")
        try:
            try:
                pack(out, offset, *[given[name] or 0 for name in integers])
            except struct.error:
                for name in integers:
                    _number(layout.members[name][1], given[name] or 0)
                raise
            for name, start, fill_member in others:
                if (value := given[name]) is not None:
                    fill_member(value, out, offset + start, buffers)
        except _Mismatch as error:
            raise _Mismatch(f".{name}{error}") from None

    return fill


def _number(layout: Layout, value: Any) -> float:
    try:
        if layout.enumerators:
            name = value.name if isinstance(value, Enum) else ""
            return layout.enumerators.index("k" + name.title().replace("_", ""))
        if layout.code == "f":
            return ctypes.c_float(value).value  # `struct` would refuse one that overflows
        return float(value) if layout.code == "d" else operator.index(value)
    except (TypeError, ValueError):
        raise _Mismatch(f" is a {layout.name}, but got {value!r}") from None
