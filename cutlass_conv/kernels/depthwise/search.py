"""Choosing a depthwise tiling, by a model of the instructions that it issues and the bytes that it
moves. The model ranks tilings. Its times are never results."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.generator.arch import WARP
from cutlass_conv.kernels.common.arguments import three_axes
from cutlass_conv.kernels.depthwise.spec import (
    PATCH_COLUMNS,
    PATCH_ROWS,
    PIXEL_BYTES,
    STRIP_COLUMNS,
    STRIP_ROWS,
    DepthwiseSpec,
)
from cutlass_conv.kernels.depthwise.tiling import Chunk, Lines, Side, Tiling, lines_of
from cutlass_conv.planning.cost import peak_macs
from cutlass_conv.planning.size_classes import typical_problem
from cutlass_conv.problem import Pass, Problem, ceil_div, round_up

# A small problem would rather have many small tiles, but their halos and partial sums may not take
# a common filter's traffic beyond the first multiple of the least possible that can be met.
_MOST_TRAFFIC, _COMMON_TAPS = (1.8, 1.95, 3), 49
_FEW_TAPS = 3  # along each side
_MOST_STRIPS = 64  # in a tile
_WAIT = 2  # assumed: the time that a lone block stalls, for each unit that it issues

# Instructions that a thread issues, rounded from the f16 kernels' machine code for sm_80.
_WINDOW = 180  # to find a window
_LOAD = 25  # for each 16 bytes of a window
_SCATTER = 150  # the same, where the members of a group go to copies of it
_WEIGHT = 160  # for each 16 bytes of a filter
_PATCH = 60  # to find a patch of the filter
_STRIP = 320  # to find a strip of outputs and write it
_GRADIENT = 110  # to find a strip of dY and read it
_PARTIALS = 600


class _Walks(NamedTuple):
    """Among the sides that `_sides` lists: where the walks start, and their steps."""

    starts: tuple[tuple[int, int], ...]
    steps: tuple[tuple[int, ...], ...]


_THOROUGH = _Walks(((5, 1), (2, 5)), tuple(filter(any, product((-1, 0, 1), repeat=2))))
# For the class of a 3x3 filter. It tries a third as many, and loses less than refitting does.
_QUICK = _Walks(((5, 1),), ((-1, 0), (0, -1), (0, 1), (1, 0)))


class Choice(NamedTuple):
    tiling: Tiling
    slabs: int
    chunks: int
    instructions: float  # that each thread issues
    traffic: int  # bytes asked of global memory, with halos, filters and partial sums
    fills: int  # of a tile's windows
    partitions: int = 1  # of the tiles, in wgrad

    @property
    def blocks(self) -> int:
        is_wgrad = self.tiling.kernel.kind is Pass.WGRAD
        return self.slabs * (self.chunks * self.partitions if is_wgrad else self.tiling.tiles)


class Channels(NamedTuple):
    """How blocks share out the channels. Only a dgrad has to add up the members of a group."""

    slabs: int
    step: int  # from one slab's first channel to the next's
    fold: int = 1  # a slab holds whole groups of dY, whose sums are added as they are written
    copies: int = 1  # or it holds channels of dX, and each member has a copy of the window


def channels_of(kernel: DepthwiseSpec, problem: Problem) -> Channels:
    multiplier = problem.k_per_group if kernel.kind is Pass.DGRAD else 1
    outputs = problem.dtype.vector * multiplier  # that make 16 bytes of dX
    if outputs > kernel.slab:
        return Channels(ceil_div(problem.c, kernel.slab), kernel.slab, copies=multiplier)
    step = kernel.slab // outputs * outputs
    return Channels(ceil_div(problem.k, step), step, fold=multiplier)


def best_tiling(kernel: DepthwiseSpec, problem: Problem, info: DeviceInfo) -> Choice:
    """The tiles that are best at the typical size of the problem's class, cut to fit this one.

    A large filter is searched at each size, since idle strips cost it more.
    """
    side = max(axis.taps for axis in problem.axes)
    typical = typical_problem(problem, info.sm_count) if side <= PATCH_COLUMNS else None
    walks = _QUICK if side == _FEW_TAPS and problem.k_per_group == 1 else _THOROUGH
    tilings = _refitted(search(kernel, typical, info, walks).tiling, problem) if typical else ()
    if tiling := next(filter(_fits, tilings), None):
        _, choice = _ranked(tiling, problem, info)
        if choice.traffic <= _MOST_TRAFFIC[1] * problem.fewest_bytes:
            return choice
    return search(kernel, problem, info)


@lru_cache(maxsize=1024)
def search(
    kernel: DepthwiseSpec, problem: Problem, info: DeviceInfo, walks: _Walks = _THOROUGH
) -> Choice:
    """There always is one: a single strip and a patch of the filter fit in shared memory."""
    (rows, columns), (d, h, w) = _lines(problem, kernel.kind), three_axes(problem.axes)
    members = sorted({min(channels_of(kernel, problem).copies, count) for count in (1, 2, 4, 8)})
    downs, acrosses = _chunks(kernel, rows, PATCH_ROWS), _chunks(kernel, columns, PATCH_COLUMNS)
    is_small = all(axis.taps <= _FEW_TAPS for axis in (h, w))
    if is_small and rows.phases * columns.phases <= kernel.threads // WARP:
        downs, acrosses = downs[-1:], acrosses[-1:]  # all of the filter at once
    found, ranked = [], partial(_ranked, problem=problem, info=info)
    for down, across, held in product(downs, acrosses, members):
        sides = _sides(rows, down, STRIP_ROWS), _sides(columns, across, STRIP_COLUMNS)
        tiling_of = partial(Tiling, kernel, members=held, frame_taps=d.taps)
        found += _descend(*sides, tiling_of, ranked, walks)
    return min(found, key=itemgetter(0))[1]


def _lines(problem: Problem, kind: Pass) -> tuple[Lines, Lines]:
    d, h, w = three_axes(problem.axes)
    images = problem.n * (d.size if kind is Pass.DGRAD else d.out)
    return lines_of(h, images, kind), lines_of(w, 1, kind)


def _ranked(tiling: Tiling, problem: Problem, info: DeviceInfo) -> tuple[tuple[int, float], Choice]:
    """A tiling's best use, after its rank: the limits that its traffic passes, and its time."""
    kernel, fewest = tiling.kernel, problem.fewest_bytes
    limits = [n * fewest for n in _MOST_TRAFFIC] if problem.taps <= _COMMON_TAPS else []
    issue_rate = peak_macs(kernel.dtype, info, tensor_cores=False) / info.sm_count
    # L2 serves the halos, at about twice the rate of memory.
    byte_rate = 2 * info.arch.bandwidth_tbs * 1e12
    resident = kernel.resident_blocks(tiling.shared_bytes, info.arch)

    def ranked(choice: Choice) -> tuple[tuple[int, float], Choice]:
        each = ceil_div(choice.blocks, info.sm_count)
        seconds = each * choice.instructions * kernel.threads / issue_rate
        seconds += choice.traffic / byte_rate
        # A block waits for its loads, and only the other blocks of its wave can fill that time.
        waves = ceil_div(each, resident)
        return (bisect_left(limits, choice.traffic), seconds * (1 + _WAIT * waves / each)), choice

    if kernel.kind is not Pass.WGRAD:
        return ranked(_stencil_choice(tiling, problem))
    return min(map(ranked, _wgrad_choices(tiling, problem, resident, info)), key=itemgetter(0))


def _refitted(old: Tiling, problem: Problem) -> Iterator[Tiling]:
    """Tilings of about the same shape for another size. Those with the fewest tiles come first."""
    rows, columns = _lines(problem, old.kernel.kind)
    wide = old.columns.strips * old.columns.tile_lines

    def cut(lines: Lines, strip: int, most: int) -> tuple[int, int, int]:
        """The tiles along an axis, and the strips and lines of each."""
        if (whole := ceil_div(lines.length, strip)) <= most:
            bundle = min(lines.count, most // whole)
            return ceil_div(lines.count, bundle), whole, bundle
        tiles = ceil_div(whole, most)
        return tiles * lines.count, ceil_div(whole, tiles), 1

    shapes = []
    for most in range(max(1, wide - 1), wide + 2):
        across, *width = cut(columns, STRIP_COLUMNS, most)
        down, *height = cut(rows, STRIP_ROWS, max(1, old.strips // math.prod(width)))
        shapes.append((down * across, abs(most - wide), height, width))
    for *_, height, width in sorted(shapes):
        yield Tiling(
            old.kernel,
            Side(rows, old.rows.chunk, STRIP_ROWS, *height),
            Side(columns, old.columns.chunk, STRIP_COLUMNS, *width),
            old.members,
        )


def _descend(
    rows: list[Side],
    columns: list[Side],
    tiling_of: Callable[..., Tiling],
    best_of: Callable[..., Any],
    walks: _Walks,
) -> list[Any]:
    """The ends of walks to ever better neighbours, or nothing if no tiling fits.

    Trying them all would be slow.
    """
    seen: dict[tuple[int, int], Any] = {}

    def visit(i: int, j: int) -> Any:
        if (i, j) not in seen and 0 <= i < len(rows) and 0 <= j < len(columns):
            tiling = tiling_of(rows[i], columns[j])
            seen[i, j] = best_of(tiling) if _fits(tiling) else None
        return seen.get((i, j))

    def walk(i: int, j: int) -> Iterator[Any]:
        while visit(i, j) is None:
            if i == j == 0:
                return
            i, j = (i - 1, j) if i > j else (i, j - 1)
        while True:
            near = [(i, j), *((i + down, j + across) for down, across in walks.steps)]
            best = min((at for at in near if visit(*at)), key=lambda at: seen[at][0])
            if best == (i, j):
                yield seen[best]
                return
            i, j = best

    starts = ((min(i, len(rows) - 1), min(j, len(columns) - 1)) for i, j in walks.starts)
    return [end for start in starts for end in walk(*start)]


def _fits(tiling: Tiling) -> bool:
    kernel = tiling.kernel
    has_warps = kernel.kind is not Pass.WGRAD or tiling.patches <= kernel.threads // WARP
    return (
        has_warps and tiling.strips <= _MOST_STRIPS and tiling.shared_bytes <= kernel.shared_bytes
    )


def _chunks(kernel: DepthwiseSpec, lines: Lines, patch: int) -> list[Chunk]:
    counts = sorted({lines.phases, *(n for n in (1, 2, 3, 4) if lines.phases % n == 0)})
    phases = [lines.phases] if lines.scatters else counts
    if kernel.kind is Pass.WGRAD:
        needed = ceil_div(lines.depth, patch)
        taps = ceil_div(lines.depth, needed)
        taps += taps == PATCH_COLUMNS - 1  # see `Wgrad::add_strip`
        cuts = sorted({min(needed, n) for n in (1, 2, 4)})
        return [Chunk(n, taps, cut) for n in phases for cut in cuts]
    depths = sorted({min(lines.depth, patch * n) for n in (1, 2, 4, 8)})
    return [Chunk(n, depth) for n in phases for depth in depths]


def _sides(lines: Lines, chunk: Chunk, strip: int) -> list[Side]:
    """From small to large: parts of a line, then several whole lines."""
    whole = ceil_div(lines.length, strip)
    sizes = (1, 2, 3, 4, 7, 8, 16, 32, 64)
    parts = sorted({min(whole, n) for n in sizes})
    bundles = sorted({min(lines.count, n) for n in sizes if n * whole <= _MOST_STRIPS} - {1})
    shapes = [*((n, 1) for n in parts), *((whole, n) for n in bundles)]
    return [Side(lines, chunk, strip, *shape) for shape in shapes]


def _patch_instructions(tiling: Tiling, rows: float, taps: float) -> float:
    """For one strip and a patch of `rows` by `taps`: reads, conversions and products."""
    pack, height = tiling.kernel.pack, min(STRIP_ROWS, tiling.rows.lines.length)
    reads = (rows + height - 1) * (taps + (STRIP_COLUMNS - 1) * math.ceil(taps / PATCH_COLUMNS))
    return _PATCH + reads * (2 * pack - 1) + height * rows * taps * STRIP_COLUMNS * pack


def shared_traffic(choice: Choice, problem: Problem) -> float:
    """The bytes that are written to shared memory and read from it."""
    tiling = choice.tiling
    rows, taps = _patch_sides(tiling)
    kernel, down, across = tiling.kernel, tiling.rows.lines, tiling.columns.lines
    is_wgrad, height = kernel.kind is Pass.WGRAD, down.length / ceil_div(down.length, STRIP_ROWS)
    strips = (
        down.count * down.length / height * across.count * ceil_div(across.length, STRIP_COLUMNS)
    )
    reads = (rows + height - 1) * (taps + (STRIP_COLUMNS - 1) * math.ceil(taps / PATCH_COLUMNS))
    rereads = 1 if rows == taps == 3 else height  # `Stencil::apply` unrolls that filter
    weights = kernel.slab * kernel.dtype.accumulator.size
    other = (
        STRIP_ROWS * STRIP_COLUMNS * PIXEL_BYTES if is_wgrad else rereads * rows * taps * weights
    )
    patches = tiling.chunks * tiling.patches * channels_of(kernel, problem).copies
    # Each 16 bytes of a window also take two offsets from its tables, for a whole batch of loads.
    windows = [tiling.source, tiling.gradient] if is_wgrad else [tiling.source]
    filled = sum(one.pixels + round_up(one.pixels, kernel.threads) for one in windows) * PIXEL_BYTES
    filled += 0 if is_wgrad else tiling.taps * weights
    each = strips * patches * (reads * PIXEL_BYTES + other) + tiling.tiles * choice.fills * filled
    return choice.slabs * each + is_wgrad * choice.blocks * kernel.stash_bytes


def _patch_sides(tiling: Tiling) -> list[float]:
    """The mean taps of a patch of the filter, down and across."""
    sides = tiling.rows, tiling.columns
    if tiling.kernel.kind is Pass.WGRAD:
        return [side.chunk.taps for side in sides]
    return [side.lines.taps / (side.chunks * side.chunk.phases) for side in sides]


def _accesses(tiling: Tiling, pixels: int) -> int:
    """The 16-byte accesses that each thread makes, to load so many pixels or taps of a slab."""
    return ceil_div(pixels * PIXEL_BYTES // 16, tiling.kernel.threads)


def _source_bytes(tiling: Tiling, problem: Problem) -> int:
    """With a multiplier, several slabs or chunks may need a part of the same 16 bytes."""
    multiplier, run, slab = problem.k_per_group, problem.dtype.vector, tiling.kernel.slab
    if tiling.kernel.kind is Pass.DGRAD:
        copies = channels_of(tiling.kernel, problem).copies
        share = min(1, (tiling.members + run - 1) / copies)
        channels = problem.k * share * ceil_div(copies, tiling.members)
    else:
        outputs = run * multiplier  # of one run of inputs
        slabs = 1 + (outputs - math.gcd(outputs, slab)) / slab
        channels = problem.c * slabs
    pixels = tiling.frame_taps * tiling.rows.reads * tiling.columns.reads
    return int(pixels * channels * problem.dtype.size)


def _stencil_choice(tiling: Tiling, problem: Problem) -> Choice:
    kernel, rows, columns = tiling.kernel, tiling.rows, tiling.columns
    is_dgrad = kernel.kind is Pass.DGRAD
    slabs, _, _, members = channels_of(kernel, problem)
    chunks = tiling.chunks * ceil_div(members, tiling.members)
    rounds = ceil_div(tiling.strips, kernel.teams)
    strips = rounds * (rows.lines.phases * columns.lines.phases if is_dgrad else 1)
    repeats = strips if chunks > 1 else 1  # the sums stay in registers while the chunks go by

    pixel = _LOAD if members == 1 else members * _SCATTER
    load = _WINDOW + _accesses(tiling, tiling.source.pixels) * pixel
    load += _accesses(tiling, tiling.taps * tiling.members) * _WEIGHT
    down, across = _patch_sides(tiling)
    products = members * tiling.chunks * tiling.patches * _patch_instructions(tiling, down, across)
    instructions = repeats * chunks * load + rounds * products + strips * _STRIP

    written = problem.c * problem.input_pixels if is_dgrad else problem.k * problem.output_pixels
    weights = tiling.tiles * problem.k * problem.taps * repeats
    traffic = _source_bytes(tiling, problem) * repeats + (written + weights) * problem.dtype.size
    return Choice(tiling, slabs, chunks, instructions, traffic, repeats * chunks)


def _wgrad_choices(
    tiling: Tiling, problem: Problem, resident: int, info: DeviceInfo
) -> Iterator[Choice]:
    kernel, warps = tiling.kernel, tiling.kernel.threads // WARP
    rounds = ceil_div(tiling.strips, warps // tiling.patches * kernel.teams // warps)
    patch = _patch_instructions(tiling, tiling.rows.chunk.taps, tiling.columns.chunk.taps)
    loads = _accesses(tiling, tiling.source.pixels) + _accesses(tiling, tiling.gradient.pixels)
    tile = 2 * _WINDOW + loads * _LOAD + rounds * (patch + _GRADIENT)

    gradients = tiling.chunks * problem.output_pixels * problem.k * problem.dtype.size
    filters = problem.k * problem.taps
    traffic = _source_bytes(tiling, problem) + gradients + filters * problem.dtype.size
    partials = 2 * filters * problem.dtype.accumulator.size  # written, and read back
    slabs = channels_of(kernel, problem).slabs
    # A wave or two of blocks, or fewer if their partial sums would outweigh the tensors.
    wave = resident * info.sm_count // (slabs * tiling.chunks)
    affordable = int(_MOST_TRAFFIC[0] * problem.fewest_bytes - traffic) // partials
    for most in sorted({max(1, n) for n in (wave, 2 * wave + 1, min(wave, affordable))}):
        each = ceil_div(tiling.tiles, most)
        partitions = ceil_div(tiling.tiles, each)
        instructions = each * tile + _PARTIALS
        moved = traffic + partitions * partials
        yield Choice(tiling, slabs, tiling.chunks, instructions, moved, tiling.chunks, partitions)
