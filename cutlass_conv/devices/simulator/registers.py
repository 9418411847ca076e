"""Gives virtual registers their places. PTX uses thousands, and reusing the places of dead ones
keeps a warp's registers within the host's cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from cutlass_conv.devices.simulator.emitter import Emitter, Operation, Target


@dataclass
class _Block:
    """A run of operations with one way in. Sets of registers are the bits of an integer."""

    first: int
    last: int
    read: int = 0  # before being written
    written: int = 0
    live_in: int = 0
    live_out: int = 0
    successors: list[_Block] = field(default_factory=list)


def allocate(code: Emitter) -> tuple[dict[int, int], int]:
    """The byte offset of each register, and the size of a warp's registers."""
    starts, ends = _lifetimes(code)
    events = sorted(
        [(start, False, number) for number, start in starts.items()]
        + [(end, True, number) for number, end in ends.items()]
    )
    slots: dict[int, int] = {}
    counts: dict[int, int] = defaultdict(int)
    free: dict[int, list[int]] = defaultdict(list)
    for _, is_end, number in events:
        size = code.sizes[number]
        if is_end:
            free[size].append(slots[number])
        elif free[size]:
            slots[number] = free[size].pop()
        else:
            slots[number] = counts[size]
            counts[size] += 1
    # The largest come first, so that each is aligned to its size.
    bases, total = {}, 0
    for size in sorted(counts, reverse=True):
        bases[size], total = total, total + size * counts[size]
    sizes = code.sizes
    return {number: bases[sizes[number]] + sizes[number] * slots[number] for number in slots}, total


def _lifetimes(code: Emitter) -> tuple[dict[int, int], dict[int, int]]:
    """The first and the last position at which each register is used or holds a needed value."""
    starts: dict[int, int] = {}
    ends: dict[int, int] = {}
    blocks = _blocks(code.operations)
    for block in blocks:
        for position in range(block.first, block.last + 1):
            operation = code.operations[position]
            for value in (*operation.sources, operation.guard):
                if value is not None and not value.is_constant:
                    starts.setdefault(value.number, position)
                    ends[value.number] = position
                    block.read |= (1 << value.number) & ~block.written
            for value in operation.results:
                starts.setdefault(value.number, position)
                ends[value.number] = position
                if operation.guard is None or value.number in code.temporaries:
                    block.written |= 1 << value.number

    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            for successor in block.successors:
                block.live_out |= successor.live_in
            live = block.read | (block.live_out & ~block.written)
            changed |= live != block.live_in
            block.live_in = live

    seen = 0
    for block in blocks:
        for number in _members(block.live_in & ~seen):
            starts[number] = min(starts[number], block.first)
        seen |= block.live_in
    seen = 0
    for block in reversed(blocks):
        for number in _members(block.live_out & ~seen):
            ends[number] = max(ends[number], block.last)
        seen |= block.live_out
    return starts, ends


def _blocks(operations: Sequence[Operation]) -> list[_Block]:
    cuts = {0, len(operations)}
    for position, operation in enumerate(operations):
        if isinstance(operation.immediate, Target):
            cuts |= {operation.immediate.position, position + 1}
        elif operation.name in ("exit", "trap"):
            cuts.add(position + 1)
    blocks = {first: _Block(first, end - 1) for first, end in pairwise(sorted(cuts))}
    for block in blocks.values():
        final = operations[block.last]
        if isinstance(final.immediate, Target):
            block.successors.append(blocks[final.immediate.position])
        if final.guard is not None or final.name not in ("bra", "exit", "trap"):
            block.successors.append(blocks[block.last + 1])
    return list(blocks.values())


def _members(bits: int) -> Iterator[int]:
    while bits:
        number = bits.bit_length() - 1
        bits ^= 1 << number
        yield number
