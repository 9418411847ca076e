"""Routes through the direct depthwise kernels."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.generator.arch import WARP
from cutlass_conv.kernels.common.arguments import pixel_strides, three_axes, written_tensor
from cutlass_conv.kernels.common.functor import epilogue_fields, stage_epilogue
from cutlass_conv.kernels.depthwise import sliding
from cutlass_conv.kernels.depthwise.search import Choice, best_tiling, channels_of, shared_traffic
from cutlass_conv.kernels.depthwise.spec import STRIP_COLUMNS, DepthwiseSpec, depthwise_kernels
from cutlass_conv.kernels.depthwise.tiling import frames_of
from cutlass_conv.planning import staging
from cutlass_conv.planning.bias import bias_partials
from cutlass_conv.planning.cost import FMA_UNITS, Work, peak_macs, sm_fill, touched_bytes
from cutlass_conv.planning.flattening import flattened, kernel_problem
from cutlass_conv.planning.plan import Draft, Fields, Route, last_resort
from cutlass_conv.planning.request import AnyTask, Task
from cutlass_conv.planning.splitting import pieces, with_partials
from cutlass_conv.planning.views import View
from cutlass_conv.problem import Axis, Pass, round_up

# A block of a strided dgrad holds every phase of a filter whose side is up to this long.
_MOST_TAPS = 16
# The kernels number the channels of a slab's groups in 32 bits.
_MOST_MEMBERS = 2**20


def routes(task: AnyTask, info: DeviceInfo, names: Collection[str]) -> Iterator[Route]:
    if not isinstance(task, Task) or task.arithmetic:
        return
    problem = task.problem
    if problem.is_depthwise and problem.k_per_group <= _MOST_MEMBERS:
        kernels = depthwise_kernels(info.arch, problem.dtype, task.kind, kernel_problem(task).rank)
        # Where a sliding kernel fills the GPU it issues far fewer instructions than any tiling.
        others = list(sliding.routes(task, info))
        estimate = last_resort if any(route.is_automatic for route in others) else None
        yield from (DepthwiseRoute(kernel, estimate=estimate) for kernel in kernels)
        yield from others


@dataclass(frozen=True)
class DepthwiseRoute(Route):
    kernel: DepthwiseSpec

    def resized(self, task: Task, info: DeviceInfo) -> Route | None:
        return None if any(route.is_automatic for route in sliding.routes(task, info)) else self

    def may_lose(self, task: Task) -> bool:
        return task.problem.k_per_group > 1

    def add(self, draft: Draft, task: Task) -> None:
        if task.kind is Pass.WGRAD:
            self._add_wgrad(draft, task)
        else:
            self._add_stencil(draft, task)

    def _add_stencil(self, draft: Draft, task: Task) -> None:
        problem, align = task.problem, task.problem.dtype.vector
        task = staging.stage_source(draft, task, align)
        kernel, task = stage_epilogue(draft, self.kernel, task, align)
        with staging.staged_outputs(draft, task, align) as task:
            parts = [task]
            has_frame_stride = kernel.rank == 3 and problem.axes[0].stride > 1
            if task.kind is Pass.DGRAD and (
                has_frame_stride or any(map(_needs_launches, problem.axes))
            ):
                parts = staging.stage_phases(draft, task, problem.c)
            for part in parts:
                for piece in pieces(flattened(part, kernel.rank), draft.options.max_bytes):
                    DepthwiseRoute(kernel)._launch_stencil(draft, _widest_across(piece))

    def _launch_stencil(self, draft: Draft, task: Task) -> None:
        problem, is_fprop = task.problem, task.kind is Pass.FPROP
        choice = best_tiling(self.kernel.general, problem, draft.info)
        tiling, channels = choice.tiling, channels_of(self.kernel, problem)
        (k, t, r, s), (frames, rows, columns) = pixel_strides(task.w), three_axes(problem.axes)
        last = (rows.taps - 1) * r + (columns.taps - 1) * s
        fields = {
            "slab_step": channels.step,
            "chunks": choice.chunks,
            "multiplier": problem.k_per_group // channels.fold,
            "members": tiling.members,
            "source": tiling.source.fields(task.source, frames_of(frames, task.kind)),
            "filter": {
                "data": task.w.read(),
                "first": 0 if is_fprop else last,
                "k": k,
                "t": t,
                "r": r if is_fprop else -r,
                "s": s if is_fprop else -s,
                "channels": problem.k,
                "taps": tiling.taps,
                "start": tiling.source.end,
            },
            "target": {
                "tensor": written_tensor(task.output),
                "channels": problem.k if is_fprop else problem.c,
                "fold": channels.fold,
                "rows": tiling.rows.lines.target,
                "columns": tiling.columns.lines.target,
            },
            "epilogue": epilogue_fields(self.kernel, task),
        }
        self._launch(draft, task, choice, fields)

    def _add_wgrad(self, draft: Draft, task: Task) -> None:
        problem = task.problem
        x, y = (staging.stage_activation(draft, v, problem.dtype.vector) for v in (task.x, task.y))
        whole = _widest_across(flattened(task.with_activations(x, y), self.kernel.rank))
        parts = list(pieces(whole, draft.options.max_bytes))
        choices = [best_tiling(self.kernel, part.problem, draft.info) for part in parts]
        counts = [choice.partitions for choice in choices]
        rows, w = sum(counts), whole.w
        shape = (rows, *w.shape[1:-1], y.shape[-1])
        partials = draft.temporary("partial sums", problem.dtype.accumulator, shape)
        bias = None if task.sums_x else bias_partials(draft, task, rows, y.shape[-1])
        for part, choice in zip(with_partials(parts, counts, partials, bias), choices, strict=True):
            self._launch_wgrad(draft, part, choice)
        partition, *taps, k = partials.strides
        draft.sum(partials.restrided((rows, *w.shape), (partition, k, *taps, 0)), w)

    def _launch_wgrad(self, draft: Draft, task: Task, choice: Choice) -> None:
        """`task.w` is the partial sums."""
        tiling, frames = choice.tiling, three_axes(task.problem.axes)[0]
        rows, columns = tiling.rows.chunk, tiling.columns.chunk
        fields = {
            "chunks": choice.chunks,
            "tiles": tiling.tiles,
            "partitions": choice.partitions,
            "multiplier": task.problem.k_per_group,
            "row_cut": {"patches": rows.patches, "taps": rows.taps},
            "column_cut": {"patches": columns.patches, "taps": columns.taps},
            "patches": tiling.patches,
            "warps": self.kernel.threads // WARP // tiling.patches,
            "x": tiling.source.fields(task.x, frames_of(frames, task.kind)),
            "dy": tiling.gradient.fields(
                task.y, frames_of(Axis(frames.out, frames.out, 1), task.kind)
            ),
            "partials": written_tensor(task.w),
            "bias": task.bias_gradient and written_tensor(task.bias_gradient),
        }
        self._launch(draft, task, choice, fields)

    def _launch(self, draft: Draft, task: Task, choice: Choice, fields: Fields) -> None:
        arguments = {
            "slabs": choice.slabs,
            "frame_taps": choice.tiling.frame_taps,
            "rows": choice.tiling.rows.fields(),
            "columns": choice.tiling.columns.fields(),
            "strips": choice.tiling.strips,
            **fields,
        }
        work = partial(self._work, task, choice, draft.info)
        draft.launch(self.kernel, arguments, choice.blocks, work, choice.tiling.shared_bytes)

    def _work(self, task: Task, choice: Choice, info: DeviceInfo) -> Work:
        problem, rows, columns = task.problem, choice.tiling.rows.lines, choice.tiling.columns.lines
        # Idle lanes of a slab and idle columns of a strip are issued. Idle strips are not.
        positions = (
            rows.count * rows.length * columns.count * round_up(columns.length, STRIP_COLUMNS)
        )
        members = channels_of(self.kernel, problem).copies
        macs = positions * problem.taps * choice.slabs * self.kernel.slab * members
        return Work(
            touched_bytes(task),
            macs,
            sm_fill(choice.blocks, info),
            peak_macs(problem.dtype, info, tensor_cores=False),
            FMA_UNITS,
            l2_bytes=choice.traffic,
            shared_bytes=shared_traffic(choice, problem),
            instructions=choice.instructions * choice.blocks * self.kernel.threads / WARP,
        )


def _needs_launches(axis: Axis) -> bool:
    """Whether the phases of a dgrad cannot share one window, or are too large for one block."""
    is_dilated = axis.dilation > 1 and axis.taps > 1
    return axis.stride > 1 and (is_dilated or round_up(axis.taps, axis.stride) > _MOST_TAPS)


def _widest_across(task: Task) -> Task:
    """Strips lie along rows, so a tall map of a few columns is taken on its side."""
    *frames, rows, columns = task.problem.axes
    if columns.out > STRIP_COLUMNS // 2 or rows.out <= columns.out:
        return task

    def turned(view: View) -> View:
        order = (*range(len(view.shape) - 3), -2, -3, -1)
        return view.restrided([view.shape[i] for i in order], [view.strides[i] for i in order])

    problem = replace(task.problem, axes=(*frames, columns, rows))
    x, w, y = map(turned, (task.x, task.w, task.y))
    return replace(task, problem=problem, x=x, w=w, y=y).map_beside_output(turned)
