"""The table of rules, and the modifiers that a rule has to account for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cutlass_conv.devices.simulator.emitter import Emitter, Space, Target
from cutlass_conv.devices.simulator.parser import PtxError

_SPACES = {
    "global": Space.GLOBAL,
    "shared": Space.SHARED,
    "shared::cta": Space.SHARED,
    "shared::cluster": Space.CLUSTER,
    "local": Space.LOCAL,
    "param": Space.PARAM,
    "param::entry": Space.PARAM,
    "param::func": Space.PARAM,
    "const": Space.CONST,
}
SCOPES = ("cta", "cluster", "gpu", "sys")
ORDERINGS = ("relaxed", "acquire", "release", "acq_rel")


class Opcode:
    """A rule takes the modifiers that it understands. One that is left over is an error."""

    def __init__(self, stem: str, modifiers: list[str]) -> None:
        self.stem, self.modifiers = stem, modifiers

    def take(self, *choices: str) -> str | None:
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *choices: str) -> str:
        if (modifier := self.take(*choices)) is None:
            raise NotImplementedError
        return modifier

    def skip(self, *choices: str) -> None:
        """Drop modifiers that cannot change what the simulator does."""
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in choices]

    def last(self) -> str:
        if not self.modifiers:
            raise PtxError("malformed PTX: the instruction has no type")
        return self.modifiers.pop()

    def space(self) -> Space:
        return _SPACES.get(self.take(*_SPACES) or "", Space.GENERIC)

    def rest(self) -> str:
        """The stem and all that is left, as the name of an operation for the runtime to know."""
        name, self.modifiers = ".".join([self.stem, *self.modifiers]), []
        return name


Rule = Callable[[Emitter, Opcode, list[str]], None]
_RULES: dict[str, Rule] = {}


def rule(stems: str) -> Callable[[Rule], Rule]:
    """Use a function for the instructions that start with any of `stems`. The longest stem wins."""

    def enter(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(stems.split(), function))
        return function

    return enter


def lower(code: Emitter, text: str, operands: list[str]) -> None:
    parts = text.split(".")
    length = next((n for n in (4, 3, 2) if ".".join(parts[:n]) in _RULES), 1)
    opcode = Opcode(".".join(parts[:length]), parts[length:])
    try:
        _RULES.get(opcode.stem, lanewise)(code, opcode, operands)
    except NotImplementedError:
        raise PtxError(f"the instruction {text} is not supported") from None
    if opcode.modifiers:
        raise PtxError(f"the modifier .{opcode.modifiers[0]} of {text} is not supported")
    code.finish_statement()


def lanewise(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    """The rule for an instruction that the runtime has under its own name."""
    name = opcode.rest()
    result, *sources = code.signature(name)
    target, *texts = counted(operands, 1 + len(sources))
    values = [code.source(text, kind) for text, kind in zip(texts, sources, strict=True)]
    code.emit(name, [code.result(target, result)], values)


def counted(operands: list[str], least: int, most: int | None = None) -> list[str]:
    if not least <= len(operands) <= (most or least):
        wanted = f"{least} to {most}" if most else least
        raise PtxError(f"malformed PTX: {len(operands)} operands where there should be {wanted}")
    return operands


@contextmanager
def branching(code: Emitter) -> Iterator[None]:
    """Turn the guard into a branch, for operations that act on all running lanes."""
    if code.guard is None:
        yield
        return
    after = Target()
    code.negated = not code.negated
    code.emit("bra", immediate=after)
    code.guard, code.negated = None, False
    yield
    code.finish_statement()
    code.land(after)
