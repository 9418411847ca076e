"""The code being built for one kernel: operations of the runtime on virtual registers."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from cutlass_conv.devices.simulator.parser import (
    Label,
    PtxError,
    Scope,
    Variable,
    bits_of,
    literal,
    split,
)

# As in `machine.h` and `memory.h`.
LANES = 32
SHARED_BASE = 1024
WINDOW_SHIFT = 56


class Space(IntEnum):
    GLOBAL = 0
    SHARED = 1
    LOCAL = 2
    PARAM = 3
    CONST = 4
    CLUSTER = 5
    GENERIC = 6

    @property
    def address_type(self) -> str:
        return "u64" if self in (Space.GLOBAL, Space.GENERIC) else "u32"


class Value(NamedTuple):
    """A register's number or a constant's bits, and the bytes that it takes for a whole warp."""

    number: int
    size: int
    is_constant: bool = False


class Place(NamedTuple):
    space: Space
    base: Value
    offset: int


@dataclass(eq=False)
class Target:
    """Where a branch goes, once that is known."""

    position: int = -1


@dataclass
class Operation:
    name: str
    results: Sequence[Value]
    sources: Sequence[Value]
    immediate: int | Target
    mode: int
    guard: Value | None
    negated: bool
    line: int


@cache
def size_of(type_name: str) -> int:
    if type_name == "pred":
        return LANES // 8
    return LANES * (8 if bits_of(type_name) == 64 else 4)


def constant(bits: int, type_name: str = "u32") -> Value:
    size = size_of(type_name)
    return Value(bits % 2 ** (64 if size == size_of("u64") else 32), size, True)


def elements(text: str) -> list[str]:
    """The members of a vector or an argument list; anything else stands for itself."""
    return split(text[1:-1]) if text[0] in "{(" else [text]


@dataclass
class Frame:
    """One function's names. A call is inlined, so each call site has a frame of its own."""

    end: Target | None = None  # where `ret` goes, if not out of the kernel
    registers: dict[tuple[Variable, str], Value] = field(default_factory=dict)
    addresses: dict[Variable, tuple[Space, int]] = field(default_factory=dict)
    targets: dict[int, Target] = field(default_factory=dict)


class Emitter:
    def __init__(
        self,
        signatures: Mapping[str, Sequence[str]],
        addresses: Mapping[Variable, tuple[Space, int]],
    ) -> None:
        self.signatures = signatures
        self.operations: list[Operation] = []
        self.sizes: list[int] = []
        self.temporaries: set[int] = set()
        self.local_bytes = 0
        self.frame = Frame()
        self._addresses = addresses
        self.carry = self._register(size_of("u32"))
        # Of the statement at hand.
        self.scope, self.line = Scope(None), 0
        self.guard: Value | None = None
        self.negated = False
        self._afterwards: list[Callable[[], object]] = []

    def emit(
        self,
        name: str,
        results: Sequence[Value] = (),
        sources: Sequence[Value] = (),
        immediate: int | Target = 0,
        mode: int = 0,
    ) -> None:
        if name not in self.signatures:
            raise NotImplementedError(name)
        self.operations.append(
            Operation(name, results, sources, immediate, mode, self.guard, self.negated, self.line)
        )

    def signature(self, name: str) -> Sequence[str]:
        if not (types := self.signatures.get(name)):
            raise NotImplementedError(name)
        return types

    def apply(self, name: str, *sources: Value, into: Value | None = None) -> Value:
        """A lanewise operation, into a new temporary unless told otherwise."""
        types = self.signature(name)
        result = into or self.temporary(types[0])
        if [value.size for value in (result, *sources)] != [size_of(kind) for kind in types]:
            raise PtxError(f"malformed PTX: the operands should be {', '.join(types)}")
        self.emit(name, [result], sources)
        return result

    def land(self, target: Target) -> None:
        target.position = len(self.operations)

    def finish_statement(self) -> None:
        while self._afterwards:
            self._afterwards.pop()()

    def temporary(self, type_name: str) -> Value:
        value = self._register(size_of(type_name))
        self.temporaries.add(value.number)
        return value

    def source(self, text: str, type_name: str) -> Value:
        if text[0] == "!":
            return self.apply("not.pred", self.source(text[1:].strip(), type_name))
        if (value := self._named_register(text)) is None:
            if (bits := literal("32" if text == "WARP_SZ" else text, type_name)) is not None:
                return constant(bits, type_name)
            if text[0] != "%" or self.scope.find(text):
                name, offset = _name_and_offset(text)
                return constant(self._address(name)[1] + offset, type_name)
            value = self._special_register(text)
        if value.size == size_of(type_name):
            return value
        if (value.size, size_of(type_name)) != (size_of("u64"), size_of("u32")):
            raise PtxError(f"malformed PTX: {text} cannot be read as a .{type_name}")
        return self.apply("low.b64", value)

    def result(self, text: str, type_name: str) -> Value:
        if text == "_":
            return self.temporary(type_name)
        if (value := self._named_register(text)) is None:
            raise PtxError(f"malformed PTX: {text} is not a declared register")
        if value.size == size_of(type_name):
            return value
        if (value.size, size_of(type_name)) != (size_of("u64"), size_of("u32")):
            raise PtxError(f"malformed PTX: {text} cannot hold a .{type_name}")
        narrow = self.temporary(type_name)
        widen = "convert.s64.s32" if type_name[0] == "s" else "convert.u64.u32"
        self._afterwards.append(lambda: self.apply(widen, narrow, into=value))
        return narrow

    def sources(self, text: str, type_name: str, count: int) -> list[Value]:
        return [self.source(item, type_name) for item in _exactly(count, text)]

    def results(self, text: str, type_name: str, count: int) -> list[Value]:
        return [self.result(item, type_name) for item in _exactly(count, text)]

    def integer(self, text: str) -> int:
        if (bits := literal(text, "s32")) is None:
            raise PtxError(f"malformed PTX: {text} should be a constant")
        return bits - 2**32 * (bits >> 31)

    def place(self, text: str, space: Space) -> Place:
        """An operand of the form `[base+offset]`."""
        if text[0] != "[":
            raise PtxError(f"malformed PTX: {text} should be an address in brackets")
        name, offset = _name_and_offset(text[1:-1])
        variable = self.scope.find(name)
        if isinstance(variable, Variable) and variable.space != "reg":
            home, address = self._address(name)
            space = home if space in (Space.GENERIC, Space.PARAM) else space
            return Place(space, constant(0, space.address_type), address + offset)
        return Place(space, self.source(name, space.address_type), offset)

    def label(self, name: str) -> Label:
        if not isinstance(label := self.scope.find(name), Label):
            raise PtxError(f"malformed PTX: there is no label {name}")
        return label

    def target(self, name: str) -> Target:
        return self.frame.targets.setdefault(self.label(name).position, Target())

    def variable(self, name: str) -> Variable:
        if not isinstance(variable := self.scope.find(name), Variable):
            raise PtxError(f"malformed PTX: {name} is not declared")
        return variable

    def address_of(self, variable: Variable) -> tuple[Space, int]:
        """Local variables, and the arguments of calls, get their place when they are first used."""
        if variable in self._addresses:
            return self._addresses[variable]
        if variable not in self.frame.addresses:
            start = self.local_bytes + -self.local_bytes % variable.alignment
            self.frame.addresses[variable] = (Space.LOCAL, start)
            self.local_bytes = start + variable.size
        return self.frame.addresses[variable]

    def _address(self, name: str) -> tuple[Space, int]:
        variable = self.variable(name)
        if variable.space == "reg":
            raise PtxError(f"malformed PTX: the register {name} has no address")
        return self.address_of(variable)

    def _register(self, size: int) -> Value:
        self.sizes.append(size)
        return Value(len(self.sizes) - 1, size)

    def _named_register(self, name: str) -> Value | None:
        variable = self.scope.find(name)
        if not isinstance(variable, Variable) or variable.space != "reg":
            return None
        if (value := self.frame.registers.get((variable, name))) is None:
            value = self.frame.registers[variable, name] = self._register(size_of(variable.type))
        return value

    def _special_register(self, text: str) -> Value:
        name, _, axis = text.partition(".")
        if name not in self.signatures or axis not in ("", "x", "y", "z"):
            raise PtxError(f"{text} is neither declared nor a special register that is supported")
        value = self.temporary("u32")
        self.emit(name, [value], mode="xyz".index(axis))
        return value


def _exactly(count: int, text: str) -> list[str]:
    if len(items := elements(text)) != count:
        raise PtxError(f"malformed PTX: {text} should have {count} elements")
    return items


def _name_and_offset(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"\s*([\w$%]+)\s*(?:\+\s*(-?\w+))?\s*", text)
    if found is None or (bits := literal(found[2] or "0", "s64")) is None:
        raise PtxError(f"malformed PTX: cannot read the operand {text!r}")
    return found[1], bits - 2**64 * (bits >> 63)
