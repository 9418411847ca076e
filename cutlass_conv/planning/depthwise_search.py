"""Choosing a depthwise tiling, by a model of the instructions that it issues and the bytes that it
moves. The model ranks tilings. Its times are never results."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.generator.arch import KIB
from cutlass_conv.generator.depthwise import (
    PATCH_COLUMNS,
    PATCH_ROWS,
    STRIP_COLUMNS,
    STRIP_ROWS,
    DepthwiseSpec,
)
from cutlass_conv.planning.cost import peak_macs
from cutlass_conv.planning.depthwise_tiling import Chunk, Lines, Side, Tiling, lines_of
from cutlass_conv.problem import Pass, Problem, ceil_div

WARP = 32
# A small problem would rather have many small tiles, but their halos and partial sums may not take
# a common filter's traffic beyond this multiple of the least possible.
_MOST_TRAFFIC, _COMMON_TAPS = 2, 49
_MOST_STRIPS = 64  # in a tile
_RESERVED_SHARED = KIB  # by the driver, for each block

# Instructions that a thread issues, roughly.
_BLOCK = 150  # to find a tile and chart a window
_LOAD = 20  # for each 16 bytes of a window
_WEIGHT = 90  # for each 16 bytes of a filter
_STRIP = 60  # to find a strip, and again for each patch of the filter
_WRITE = 160  # for a strip's outputs
_PARTIALS = 500


class Choice(NamedTuple):
    tiling: Tiling
    slabs: int
    chunks: int
    shares: int = 1  # of the tiles, in wgrad

    @property
    def blocks(self) -> int:
        is_wgrad = self.tiling.kernel.kind is Pass.WGRAD
        return self.slabs * (self.chunks * self.shares if is_wgrad else self.tiling.tiles)


@lru_cache(maxsize=1024)
def best_tiling(kernel: DepthwiseSpec, problem: Problem, info: DeviceInfo) -> Choice:
    """There always is one: a single strip and a patch of the filter fit in shared memory."""
    judge = _judge_wgrad if kernel.kind is Pass.WGRAD else _judge_stencil
    most_bytes = _MOST_TRAFFIC * problem.fewest_bytes

    def rank(judged: tuple[Choice, float, float]) -> tuple[bool, float]:
        choice, instructions, moved = judged
        resident = _resident(choice.tiling, info)
        # A block waits for its loads, and only the other blocks of its SM can fill that time.
        issued = ceil_div(choice.blocks, info.sm_count) * instructions * kernel.threads
        seconds = issued * info.sm_count / peak_macs(kernel.dtype, info, tensor_cores=False)
        seconds += moved / (info.arch.bandwidth_tbs * 1e12) / 2
        return problem.taps <= _COMMON_TAPS and moved > most_bytes, seconds * (1 + 1 / resident)

    judged = (j for tiling in _tilings(kernel, problem) for j in judge(tiling, problem, info))
    return min(judged, key=rank)[0]


def _resident(tiling: Tiling, info: DeviceInfo) -> int:
    fit = info.arch.shared_per_sm // (tiling.shared_bytes + _RESERVED_SHARED)
    return max(1, min(fit, tiling.kernel.min_blocks))


def _tilings(kernel: DepthwiseSpec, problem: Problem) -> Iterator[Tiling]:
    rows = lines_of(problem.rows, problem.n, kernel.kind)
    columns = lines_of(problem.columns, 1, kernel.kind)
    members = [1]
    if kernel.kind is Pass.DGRAD:
        members = sorted({min(problem.k_per_group, count) for count in (1, 2, 4, 8)})
    downs = [_sides(rows, c, STRIP_ROWS) for c in _chunks(kernel, rows, PATCH_ROWS)]
    acrosses = [_sides(columns, c, STRIP_COLUMNS) for c in _chunks(kernel, columns, PATCH_COLUMNS)]
    for down, across, held in product(downs, acrosses, members):
        for row in down:
            for column in across:
                tiling = Tiling(kernel, row, column, held)
                if kernel.kind is Pass.WGRAD and tiling.patches > kernel.threads // WARP:
                    break
                if tiling.strips > _MOST_STRIPS or tiling.shared_bytes > kernel.shared_bytes:
                    break  # the sides only grow
                yield tiling


def _chunks(kernel: DepthwiseSpec, lines: Lines, patch: int) -> list[Chunk]:
    counts = sorted({lines.phases, *(n for n in (1, 2, 3, 4) if lines.phases % n == 0)})
    phases = [lines.phases] if lines.scatters else counts
    if kernel.kind is Pass.WGRAD:
        needed = ceil_div(lines.depth, patch)
        taps = ceil_div(lines.depth, needed)
        taps += taps == PATCH_COLUMNS - 1  # see `Wgrad::add_strip`
        return [Chunk(n, taps, cut) for n in phases for cut in {min(needed, n) for n in (1, 2, 4)}]
    depths = (
        {min(lines.depth, patch * n) for n in (1, 2, 4, 8)} if lines.depth > 7 else {lines.depth}
    )
    return [Chunk(n, depth) for n in phases for depth in sorted(depths)]


def _sides(lines: Lines, chunk: Chunk, strip: int) -> list[Side]:
    """From small to large: parts of a line, then several whole lines."""
    whole = ceil_div(lines.length, strip)
    sizes = (1, 2, 3, 4, 7, 8, 16, 32, 64)
    parts = sorted({min(whole, n) for n in sizes})
    bundles = sorted({min(lines.count, n) for n in sizes if n * whole <= _MOST_STRIPS} - {1})
    shapes = [*((n, 1) for n in parts), *((whole, n) for n in bundles)]
    return [Side(lines, chunk, strip, *shape) for shape in shapes]


def _patch_instructions(kernel: DepthwiseSpec, rows: float, taps: float, height: int) -> float:
    """For one strip and a patch of `rows` by `taps`: reads, conversions and products."""
    reads = (rows + height - 1) * (taps + (STRIP_COLUMNS - 1) * -(-taps // PATCH_COLUMNS))
    products = height * rows * taps * STRIP_COLUMNS * kernel.pack
    return _STRIP + reads * (2 * kernel.pack - 1) + products


def _source_bytes(tiling: Tiling, problem: Problem) -> int:
    """With a multiplier, each output channel has its own copy of an input in the window."""
    return tiling.rows.reads * tiling.columns.reads * problem.k * problem.dtype.size


def _judge_stencil(
    tiling: Tiling, problem: Problem, info: DeviceInfo
) -> Iterator[tuple[Choice, float, float]]:
    kernel, rows, columns = tiling.kernel, tiling.rows.lines, tiling.columns.lines
    is_dgrad, loaders = kernel.kind is Pass.DGRAD, kernel.threads // 4
    members = problem.k_per_group if is_dgrad else 1
    chunks = tiling.chunks * ceil_div(members, tiling.members)
    rounds, phases = ceil_div(tiling.strips, kernel.teams), rows.phases * columns.phases
    writes = rounds * (phases if is_dgrad else 1)
    repeats = writes if chunks > 1 else 1

    load = (
        ceil_div(tiling.source.pixels, loaders) * _LOAD * (members if members == 1 else 3 * members)
    )
    load += _BLOCK + ceil_div(tiling.taps * tiling.members, loaders) * _WEIGHT
    patches = tiling.chunks * tiling.patches
    down, across = (
        s.lines.taps / (s.chunks * s.chunk.phases) for s in (tiling.rows, tiling.columns)
    )
    patch = _patch_instructions(kernel, down, across, min(STRIP_ROWS, rows.length))
    instructions = repeats * chunks * load + rounds * members * patches * patch + writes * _WRITE

    channels = problem.c if is_dgrad else problem.k
    written = channels * (problem.input_pixels if is_dgrad else problem.output_pixels)
    weights = tiling.tiles * problem.k * problem.taps * repeats
    moved = _source_bytes(tiling, problem) * repeats + (written + weights) * problem.dtype.size
    yield Choice(tiling, ceil_div(channels, kernel.slab), chunks), instructions, moved


def _judge_wgrad(
    tiling: Tiling, problem: Problem, info: DeviceInfo
) -> Iterator[tuple[Choice, float, float]]:
    kernel, rows, columns = tiling.kernel, tiling.rows, tiling.columns
    warps, loaders = kernel.threads // WARP, kernel.threads // 4
    rounds = ceil_div(tiling.strips, warps // tiling.patches * kernel.teams // warps)
    height = min(STRIP_ROWS, rows.lines.length)
    patch = _patch_instructions(kernel, rows.chunk.taps, columns.chunk.taps, height)
    loads = ceil_div(tiling.source.pixels, loaders) + ceil_div(tiling.gradient.pixels, loaders)
    tile = 2 * _BLOCK + loads * _LOAD + rounds * (patch + STRIP_ROWS * STRIP_COLUMNS * 3)

    gradients = tiling.chunks * problem.output_pixels * problem.k * problem.dtype.size
    moved = _source_bytes(tiling, problem) + gradients
    partials = problem.k * problem.taps * 2 * problem.dtype.accumulator.size
    slabs = ceil_div(problem.k, kernel.slab)
    # One wave of blocks, or fewer if their partial sums would outweigh the tensors.
    wave = _resident(tiling, info) * info.sm_count // (slabs * tiling.chunks)
    affordable = (_MOST_TRAFFIC * problem.fewest_bytes - moved) // partials - 1
    for most in {max(1, n) for n in (wave, 2 * wave + 1, min(wave, affordable))}:
        each = ceil_div(tiling.tiles, most)
        choice = Choice(tiling, slabs, tiling.chunks, ceil_div(tiling.tiles, each))
        yield choice, each * tile + _PARTIALS, moved + (choice.shares + 1) * partials
