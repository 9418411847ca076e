"""Routes through the stem kernels, which read X and the filter at any strides."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.generator.arch import WARP
from cutlass_conv.kernels.common.arguments import read_tensor, written_tensor
from cutlass_conv.kernels.common.functor import epilogue_fields, stage_epilogue
from cutlass_conv.kernels.hopper.launches import stage_results, store_fields
from cutlass_conv.kernels.hopper.spec import ROW_BYTES, SUBTILE_ROWS
from cutlass_conv.kernels.hopper.tiling import epilogue_traffic
from cutlass_conv.kernels.stem.patches import CELL_BYTES, WARPS, Patches
from cutlass_conv.kernels.stem.spec import SUBTILE_BYTES, StemSpec, stem_kernels
from cutlass_conv.planning import cost, planar, staging
from cutlass_conv.planning.bias import bias_partials
from cutlass_conv.planning.flattening import can_flatten, flattened, kernel_problem
from cutlass_conv.planning.grouping import STEM_CHANNELS
from cutlass_conv.planning.plan import Declined, Draft, Fields, Route
from cutlass_conv.planning.request import AnyTask, Task
from cutlass_conv.planning.splitting import pieces, with_partials
from cutlass_conv.problem import Pass, ceil_div

_MOST_PATCHES = 2**24  # the kernels number their rows in 32 bits
# These are also constants of the headers.
_TAPS_PER_STEP, _TAPS_PER_SUBTILE = 4, 16  # in fprop
_TAPS_PER_GROUP, _TAPS_PER_BLOCK = 32, 64  # in wgrad
# Instructions that a warp issues, rounded from the f16 kernels' machine code.
_STEP, _FILTER_SUBTILE, _GROUP, _PARTIALS = 12, 300, 110, 300
_MMA_SYNC_STEP, _MMA_SYNC_LOAD = 20, 20  # more, for each step and for a patch of dY


def routes(task: AnyTask, info: DeviceInfo, names: Collection[str]) -> Iterator[Route]:
    if not isinstance(task, Task) or task.arithmetic or task.diagonal:
        return
    problem = kernel_problem(task)
    if problem.groups > 1 or problem.c > STEM_CHANNELS:
        return
    for kernel in stem_kernels(info.arch, problem.dtype, task.kind, problem.rank):
        route = StemWgradRoute if task.kind is Pass.WGRAD else StemRoute
        yield from (route(kernel, columns) for columns in (8, 16, 64))


@dataclass(frozen=True)
class StemRoute(Route):
    kernel: StemSpec
    patch_columns: int

    @property
    def settings(self) -> Mapping[str, int]:
        return {"patch_columns": self.patch_columns}

    def resized(self, task: Task, info: DeviceInfo) -> Route | None:
        return self

    def may_lose(self, task: Task) -> bool:
        return task.y.is_ragged

    def add(self, draft: Draft, task: Task) -> None:
        align = task.problem.dtype.vector
        kernel, task = stage_epilogue(draft, self.kernel, task, align)
        with stage_results(draft, kernel, task) as task:
            for piece in self._pieces(draft, task):
                replace(self, kernel=kernel)._launch(draft, piece)

    def _pieces(self, draft: Draft, task: Task) -> list[Task]:
        """The kernels' offsets have 32 bits. X is copied only if no cut would make it fit."""
        x, limit = task.x, draft.options.max_bytes
        is_compact = x.has_adjacent_channels and x.span <= x.count * x.dtype.size
        if not ((is_compact or planar.has_small_images(x, limit)) and can_flatten(task, 2)):
            task = replace(task, x=staging.packed_copy(draft, x))
        if task.w.span >= 2**31:
            raise Declined("the filter's elements are too far apart")
        parts = list(pieces(flattened(task, 2), limit))
        if any(Patches(part.problem, self.patch_columns).count > _MOST_PATCHES for part in parts):
            raise Declined("the patches are nearly empty, and their rows too many to count")
        return parts

    def _resident(self, shared_bytes: int, info: DeviceInfo) -> int:
        if shared_bytes > self.kernel.shared_bytes:
            raise Declined("a patch's window does not fit in shared memory")
        return info.sm_count * self.kernel.resident_blocks(shared_bytes, info.arch)

    def _stores(self, task: Task, patches: Patches) -> Fields:
        if self.kernel.is_hopper:
            return store_fields(self.kernel, task, {"patches": patches.fields()}, patches.subtiles)
        return {
            "output": written_tensor(task.y),
            "channel_stride": task.y.strides[-1],
            "is_planar": not task.y.is_aligned(task.y.dtype.vector),
            "pixels": patches.fields(),
            "channels": task.problem.k,
            "epilogue": epilogue_fields(self.kernel, task),
        }

    def _rate(self, info: DeviceInfo) -> float:
        rate = cost.peak_macs if self.kernel.is_hopper else cost.mma_sync_macs
        return rate(self.kernel.dtype, info)

    def _launch(self, draft: Draft, task: Task) -> None:
        kernel, problem, info = self.kernel, task.problem, draft.info
        patches = Patches(problem, self.patch_columns)
        subtiles = ceil_div(problem.taps, _TAPS_PER_SUBTILE)
        table = kernel.storage_bytes + subtiles * SUBTILE_BYTES
        start = table + subtiles * _TAPS_PER_SUBTILE * 4
        shared = start + patches.window_bytes
        columns = ceil_div(problem.k, SUBTILE_ROWS)
        each = max(1, min(patches.count, self._resident(shared, info) // columns))
        fields = {
            "stores": self._stores(task, patches),
            "window": patches.window_fields(task.x, start),
            "filter": read_tensor(task.w),
            "filter_channel_stride": task.w.strides[-1],
            "columns": columns,
            "patches": patches.count,
            "blocks_per_column": each,
            "subtiles": subtiles,
            "table": table,
        }

        tiles, blocks = patches.count * columns, each * columns
        steps = ceil_div(problem.taps, _TAPS_PER_STEP)
        stores = epilogue_traffic(kernel, task, patches.count * SUBTILE_ROWS)
        if not task.output.is_aligned(task.output.dtype.vector):
            run = min(WARP if kernel.is_hopper else 8, patches.columns)
            stores = stores._replace(l2_bytes=cost.planar_bytes(task.output, run))
        # A step reads as much of the window as there is of B, which `wgmma` reads once for all
        # the warps. Each thread also reads the table.
        quarters = (2 if kernel.is_hopper else 1 + WARPS) * steps + subtiles
        gathered = patches.cells * CELL_BYTES + quarters * SUBTILE_BYTES // 4
        stored = stores.shared_bytes * kernel.is_hopper
        step = _STEP + _MMA_SYNC_STEP * (not kernel.is_hopper)
        tap_bytes = min(cost.SECTOR_BYTES, task.w.pixel_stride * task.w.dtype.size)
        filters = problem.c * problem.k * (problem.taps * tap_bytes + subtiles * cost.SECTOR_BYTES)
        issued = tiles * (patches.instructions + steps * step) + blocks * subtiles * _FILTER_SUBTILE
        work = cost.Work(
            cost.touched_bytes(task),
            tiles * SUBTILE_ROWS**2 * steps * _TAPS_PER_STEP * STEM_CHANNELS,
            cost.sm_fill(tiles, info),
            self._rate(info),
            l2_bytes=columns * patches.window_l2_bytes(task.x) + each * filters + stores.l2_bytes,
            shared_bytes=tiles * gathered + blocks * subtiles * SUBTILE_BYTES + stored,
            instructions=WARPS * issued + stores.instructions,
        )
        draft.launch(kernel, fields, blocks, work, shared)


class StemWgradRoute(StemRoute):
    def add(self, draft: Draft, task: Task) -> None:
        problem, w = task.problem, task.w
        y = staging.stage_activation(draft, task.y, problem.dtype.vector)
        parts, k = self._pieces(draft, replace(task, y=y)), y.shape[-1]
        tiles = ceil_div(k, SUBTILE_ROWS) * ceil_div(problem.taps, _TAPS_PER_BLOCK)
        patches = [Patches(part.problem, self.patch_columns) for part in parts]
        shared = self.kernel.storage_bytes + patches[0].window_bytes
        most = max(1, self._resident(shared, draft.info) // tiles)
        counts = [min(most, one.count) for one in patches]
        shape = (sum(counts), *w.shape[1:], k)
        partials = draft.temporary("partial sums", problem.dtype.accumulator, shape)
        bias = None if task.sums_x else bias_partials(draft, task, shape[0], k)
        for part in with_partials(parts, counts, partials, bias):
            self._launch(draft, part)
        partition, *strides, _ = partials.strides
        draft.sum(partials.restrided((shape[0], *w.shape), (partition, 1, *strides)), w)

    def _launch(self, draft: Draft, task: Task) -> None:
        """`task.w` is the partial sums."""
        kernel, problem, info, y = self.kernel, task.problem, draft.info, task.y
        patches, partitions = Patches(problem, self.patch_columns), task.w.shape[0]
        columns, rows = ceil_div(y.shape[-1], SUBTILE_ROWS), ceil_div(problem.taps, _TAPS_PER_BLOCK)
        fields = {
            "dy": patches.subtiles(y, y.read()) if kernel.is_hopper else read_tensor(y),
            "pixels": patches.fields(),
            "window": patches.window_fields(task.x, kernel.storage_bytes),
            "columns": columns,
            "rows": rows,
            "patches": patches.count,
            "partitions": partitions,
            "partials": task.w.written(),
            "bias": task.bias_gradient and task.bias_gradient.written(),
            "filters": y.shape[-1],
        }

        tiles, blocks = patches.count * columns * rows, partitions * columns * rows
        groups = patches.count * columns * ceil_div(problem.taps, _TAPS_PER_GROUP)
        dy = problem.output_pixels * cost.pixel_bytes(y, ROW_BYTES)
        # A group reads two subtiles of the window, one of its addresses, and dY for two products.
        subtiles = tiles + groups * (3 + (2 if kernel.is_hopper else WARPS))
        issued = tiles * patches.instructions + groups * _GROUP + blocks * _PARTIALS
        if not kernel.is_hopper:
            issued += tiles * _MMA_SYNC_LOAD + groups * 4 * _MMA_SYNC_STEP
        work = cost.Work(
            cost.touched_bytes(task),
            groups * SUBTILE_ROWS**2 * _TAPS_PER_GROUP * STEM_CHANNELS,
            cost.sm_fill(tiles, info),
            self._rate(info),
            l2_bytes=rows * (columns * patches.window_l2_bytes(task.x) + dy) + task.w.span,
            shared_bytes=tiles * patches.cells * CELL_BYTES + subtiles * SUBTILE_BYTES,
            instructions=WARPS * issued,
        )
        draft.launch(kernel, fields, blocks, work, kernel.storage_bytes + patches.window_bytes)
