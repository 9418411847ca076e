"""From the PTX of a kernel to threaded code: a list of calls into the runtime."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from cutlass_conv.devices.simulator.emitter import (
    SHARED_BASE,
    WINDOW_SHIFT,
    Emitter,
    Frame,
    Space,
    Target,
    Value,
    constant,
    elements,
    size_of,
)
from cutlass_conv.devices.simulator.lowering import lower
from cutlass_conv.devices.simulator.lowering.rules import branching
from cutlass_conv.devices.simulator.parser import (
    Function,
    PtxError,
    Scope,
    Statement,
    Variable,
    parse,
)
from cutlass_conv.devices.simulator.registers import allocate

_TUNING = {
    *("maxntid", "reqntid", "minnctapersm", "maxnreg"),
    *("reqnctapercluster", "maxclusterrank", "explicitcluster"),
}
# What these do on a GPU is to stop the kernel.
_FATAL_CALLS = ("__assertfail",)


@dataclass(frozen=True)
class Translation:
    """Plain data, for the cache to hold as JSON."""

    params_bytes: int
    static_shared_bytes: int  # with the padding before the dynamic part
    local_bytes: int
    register_bytes: int
    const_bytes: int
    variables: str  # their first contents, in hexadecimal
    tuning: dict[str, list[int]]
    constants: list[tuple[int, int]]  # the bits of one lane, and the size for all
    operands: list[int]
    # The operation, the place of its first operand, then the other fields of an Instruction.
    code: list[tuple[str, int, int, int, int, int, int]]


def translate(text: str, name: str, signatures: Mapping[str, Sequence[str]]) -> Translation:
    functions = parse(text)
    entry = functions.get(name)
    if entry is None or not entry.is_entry:
        raise PtxError(f"the PTX has no entry called {name}")
    if unknown := sorted(entry.tuning.keys() - _TUNING):
        raise PtxError(f"the directive .{unknown[0]} is not supported")

    memory = _Memory(entry, functions.values())
    code = Emitter(signatures, memory.addresses)
    _lower_function(code, functions, (entry,))
    code.emit("exit")
    offsets, register_bytes = allocate(code)

    constants: dict[Value, int] = {}
    pool_bytes = 0

    def encode(value: Value) -> int:
        nonlocal pool_bytes
        if not value.is_constant:
            return offsets[value.number]
        if value not in constants:
            # A predicate takes the room of a word, which keeps the rest aligned.
            constants[value] = pool_bytes + 1
            pool_bytes += max(value.size, size_of("u32"))
        return constants[value]

    operands: list[int] = []
    rows = []
    always = constant(-1, "pred")
    for step in code.operations:
        immediate = (
            step.immediate.position if isinstance(step.immediate, Target) else step.immediate
        )
        guard = (encode(step.guard or always), step.negated * (2**32 - 1))
        rows.append((step.name, len(operands), immediate, *guard, int(step.mode), step.line))
        operands += map(encode, (*step.results, *step.sources))
    return Translation(
        params_bytes=memory.params_bytes,
        static_shared_bytes=memory.static_shared_bytes,
        local_bytes=code.local_bytes,
        register_bytes=register_bytes,
        const_bytes=memory.const_bytes,
        variables=memory.contents.hex(),
        tuning={key: list(numbers) for key, numbers in entry.tuning.items()},
        constants=[(value.number, max(value.size, size_of("u32"))) for value in constants],
        operands=operands,
        code=rows,
    )


class _Memory:
    """The place of each variable that is not private to a thread."""

    def __init__(self, entry: Function, functions: Iterable[Function]) -> None:
        self.addresses: dict[Variable, tuple[Space, int]] = {}
        declared = _declared(entry, functions)
        within = {
            space: [v for v in declared if v.space == space and not v.is_extern]
            for space in ("shared", "const", "global")
        }
        self.params_bytes = self._lay_out(entry.params, Space.PARAM, 0)

        end = self._lay_out(within["shared"], Space.SHARED, SHARED_BASE)
        dynamic = [v for v in declared if v.space == "shared" and v.is_extern]
        end += -end % math.lcm(*(variable.alignment for variable in dynamic))
        self.addresses.update(dict.fromkeys(dynamic, (Space.SHARED, end)))
        self.static_shared_bytes = end - SHARED_BASE

        window = Space.CONST << WINDOW_SHIFT
        self.const_bytes = self._lay_out(within["const"], Space.CONST, 0)
        end = self._lay_out(within["global"], Space.GLOBAL, window + self.const_bytes)
        self.contents = bytearray(end - window)
        for variable in within["const"] + within["global"]:
            start = self.addresses[variable][1] % window
            self.contents[start : start + len(variable.contents)] = variable.contents

    def _lay_out(self, variables: Iterable[Variable], space: Space, position: int) -> int:
        for variable in variables:
            position += -position % variable.alignment
            self.addresses[variable] = (space, position)
            position += variable.size
        return position


def _declared(entry: Function, functions: Iterable[Function]) -> list[Variable]:
    """The variables that the entry, or a function that it might call, can see."""
    scopes: dict[Scope, None] = {}
    for function in functions:
        for statement in function.body if function is entry or not function.is_entry else ():
            scope = statement.scope
            while scope not in scopes:
                scopes[scope] = None
                scope = scope.parent or scope
    return [item for scope in scopes for item in scope.names.values() if isinstance(item, Variable)]


def _lower_function(
    code: Emitter, functions: Mapping[str, Function], callers: tuple[Function, ...]
) -> None:
    body, frame = callers[-1].body, code.frame
    positions = []
    for statement in body:
        positions.append(len(code.operations))
        try:
            _begin(code, statement)
            if statement.opcode in ("call", "call.uni"):
                _inline(code, functions, callers, statement.operands)
            else:
                lower(code, statement.opcode, statement.operands)
        except PtxError as error:
            raise PtxError(str(error), error.line or statement.line) from None
        code.guard, code.negated = None, False
    positions.append(len(code.operations))
    for index, target in frame.targets.items():
        target.position = positions[index]


def _begin(code: Emitter, statement: Statement) -> None:
    code.scope, code.line = statement.scope, statement.line
    if statement.guard is None:
        return
    name = statement.guard.lstrip("! \t")
    guard = code.source(name, "pred")
    # The first of several operations must not change the guard of the rest.
    if statement.operands and name in statement.operands[0].replace("|", " ").split():
        guard = code.apply("mov.pred", guard)
    code.guard, code.negated = guard, statement.guard[0] == "!"


def _inline(
    code: Emitter,
    functions: Mapping[str, Function],
    callers: tuple[Function, ...],
    operands: list[str],
) -> None:
    names = [text for text in operands if text[0] != "("]
    arguments = [name for text in operands if text[0] == "(" for name in elements(text)]
    if len(names) != 1:
        raise PtxError("an indirect call is not supported")
    if names[0] in _FATAL_CALLS:
        return code.emit("trap")
    if (callee := functions.get(names[0])) is None:
        raise PtxError(f"a call to {names[0]}, which the PTX does not define, is not supported")
    if any(callee is caller for caller in callers):
        raise PtxError(f"the recursive call to {callee.name} is not supported")
    formals = callee.results + callee.params
    if len(formals) != len(arguments) or any(formal.space != "param" for formal in formals):
        raise PtxError(f"this call to {callee.name} should pass {len(formals)} .param variables")

    end, outer = Target(), code.frame
    places = [code.address_of(code.variable(name)) for name in arguments]
    with branching(code):
        code.frame = Frame(end, addresses=dict(zip(formals, places, strict=True)))
        _lower_function(code, functions, (*callers, callee))
        code.frame = outer
        code.land(end)
