"""mbarriers, and the bulk copies that report to them."""

from __future__ import annotations

from cutlass_conv.devices.simulator.emitter import Emitter, Space, Value, constant
from cutlass_conv.devices.simulator.lowering.memory import without_hints
from cutlass_conv.devices.simulator.lowering.rules import ORDERINGS, SCOPES, Opcode, counted, rule
from cutlass_conv.devices.simulator.parser import PtxError, split

_SHARED = (Space.SHARED, Space.CLUSTER)
_RANKS = ("1d", "2d", "3d", "4d", "5d")
_ZERO = constant(0)


def _address(code: Emitter, text: str, space: Space) -> Value:
    home, base, offset = code.place(text, space)
    if home.address_type != (kind := space.address_type):
        raise PtxError(f"{text} is in the wrong state space")
    return code.apply(f"add.{kind}", base, constant(offset, kind)) if offset else base


def _mbarrier(code: Emitter, opcode: Opcode, text: str) -> Value:
    opcode.skip(*ORDERINGS, *SCOPES)
    opcode.need("b64")
    if opcode.space() not in (*_SHARED, Space.GENERIC):
        raise NotImplementedError
    # The low half of a generic address in the shared window is its shared address.
    return _address(code, text, Space.CLUSTER)


@rule("mbarrier.init mbarrier.inval")
def set_up(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    address, *count = counted(operands, 2 if opcode.stem == "mbarrier.init" else 1)
    sources = [_mbarrier(code, opcode, address), *(code.source(text, "u32") for text in count)]
    code.emit(opcode.stem, [], sources)


@rule("mbarrier.arrive mbarrier.arrive_drop")
def arrive(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    state, address, *count = counted(operands, 2, 3)
    amount = code.source(count[0], "u32") if count else constant(1)
    counts = (constant(1), amount) if opcode.take("expect_tx") else (amount, _ZERO)
    sources = [_mbarrier(code, opcode, address), *counts]
    drops = opcode.stem == "mbarrier.arrive_drop"
    code.emit("mbarrier.update", [code.result(state, "b64")], sources, mode=drops)


@rule("mbarrier.expect_tx mbarrier.complete_tx")
def count_bytes(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    address, count = counted(operands, 2)
    amount = code.source(count, "u32")
    if opcode.stem == "mbarrier.complete_tx":
        amount = code.apply("neg.s32", amount)
    sources = [_mbarrier(code, opcode, address), _ZERO, amount]
    code.emit("mbarrier.update", [code.temporary("b64")], sources)


@rule("mbarrier.test_wait mbarrier.try_wait")
def test(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    """A state from an arrival is just its phase's parity, and a time limit is only a hint."""
    opcode.skip("parity")
    over, address, phase, *_ = counted(operands, 3, 4)
    sources = [_mbarrier(code, opcode, address), code.source(phase, "u32")]
    code.emit("mbarrier.test", [code.result(over, "pred")], sources)


@rule("cp.async.bulk")
def copy(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    operands = without_hints(opcode, operands)
    rank = int(opcode.need(*_RANKS)[0]) if opcode.take("tensor") else 0
    mode = (opcode.take("tile", "im2col", "im2col_no_offs") or "tile") if rank else "linear"
    to, origin = opcode.space(), opcode.space()
    loads = to in _SHARED and origin == Space.GLOBAL
    if not loads and (to, origin) != (Space.GLOBAL, Space.SHARED):
        raise NotImplementedError
    opcode.need("mbarrier::complete_tx::bytes" if loads else "bulk_group")
    multicasts = loads and bool(opcode.take("multicast::cluster"))

    counted(operands, 2 + (not rank) + loads + (mode == "im2col") + multicasts)
    shared, remote = operands[:2] if loads else operands[1::-1]
    rest = iter(operands[2:])
    if rank:
        tensor_map, coordinates = counted(split(remote[1:-1]), 2)
        remote, place = f"[{tensor_map}]", code.sources(coordinates, "s32", rank)
    else:
        place = [code.source(next(rest), "u32")]
    barrier = _address(code, next(rest), Space.CLUSTER) if loads else _ZERO
    if mode == "im2col":
        place += code.sources(next(rest), "u16", rank - 2)
    blocks = code.source(next(rest), "b16") if multicasts else _ZERO
    ends = (_address(code, remote, Space.GENERIC), _address(code, shared, Space.CLUSTER))
    name = f"bulk.{'load' if loads else 'store'}.{mode}"
    code.emit(name, [], [*ends, barrier, blocks, *place], rank, multicasts)


@rule("cp.async.bulk.prefetch")
def prefetch(code: Emitter, opcode: Opcode, operands: list[str]) -> None:
    """It changes nothing that a kernel can see."""
    counted(without_hints(opcode, operands), 1, 2)
    opcode.skip("tensor", "L2", "global", "tile", "im2col", *_RANKS)
