"""The input of an 8-bit convolution: codes, channels-last, and padded as the weight is."""

from __future__ import annotations

from cutlass_conv.generator.arch import WARP
from cutlass_conv.kernels.common.arguments import read_tensor
from cutlass_conv.kernels.int8_fp8.spec import QuantizeSpec
from cutlass_conv.planning import cost, staging
from cutlass_conv.planning.plan import Draft
from cutlass_conv.planning.views import View
from cutlass_conv.problem import Problem, ceil_div, round_up

# Planes are read 16 pixels at a time, so that a warp loads and stores whole 32-byte sectors.
_PLANAR_LANES_LOG2 = 4
_LOAD_BYTES = 16
# Instructions, rounded from the machine code: a thread's, and those for each element that it loads.
_THREAD, _IN_VECTORS, _SINGLY = 150, 8, 13


def run_of(packed: Problem) -> int:
    """The channels that the kernels move at a time."""
    return min(packed.c, packed.dtype.vector)


def stage_codes(
    draft: Draft, x: View, scale: View | None, offset: View | None, packed: Problem
) -> View:
    """Floats become (x - offset) / scale, rounded. Codes are copied only if they have to be."""
    kernel, run = QuantizeSpec(packed.dtype), run_of(packed)
    if x.dtype is packed.dtype:
        return staging.stage_activation(draft, x, run, packed.groups)
    assert scale is not None
    codes = draft.temporary(x.name, packed.dtype, (*x.shape[:-1], packed.c))
    lanes_log2 = 0 if x.has_adjacent_channels else _PLANAR_LANES_LOG2
    frames, rows, columns = (1, *x.shape[1:-1])[-3:]
    arguments = {
        "from": read_tensor(x),
        "channel_stride": x.strides[-1],
        "type": x.dtype,
        "scale": scale.read(),
        "offset": offset and offset.read(),
        "to": codes.written(),
        "pixels": packed.input_pixels,
        "channels": x.shape[-1] // packed.groups,
        "frames": frames,
        "rows": rows,
        "columns": columns,
        "runs": packed.c // run,
        "runs_per_group": packed.c_per_group // run,
        "run": run,
        "lanes_log2": lanes_log2,
        "is_aligned": x.split(-1, packed.groups).is_aligned(min(run, x.dtype.vector)),
    }
    threads = round_up(packed.input_pixels, 1 << lanes_log2) * (packed.c // run)
    blocks, size = ceil_div(threads, kernel.threads), x.dtype.size
    if x.has_adjacent_channels:  # each load takes half a sector at most
        read = threads * ceil_div(run * size, _LOAD_BYTES) * cost.SECTOR_BYTES
    else:
        read = cost.planar_bytes(x, 1 << lanes_log2)
    each = _THREAD + run * (_IN_VECTORS if arguments["is_aligned"] else _SINGLY)
    work = cost.Work(
        x.count * size + codes.count,
        fill=cost.sm_fill(blocks, draft.info),
        l2_bytes=(read if run * size > _LOAD_BYTES else x.count * size) + codes.count,
        instructions=threads * each / WARP,
    )
    draft.launch(kernel, arguments, blocks, work)
    draft.note_copy(x, "quantization")
    return codes
