"""A few lines of PTX as a kernel.

The body finds the thread's and the block's index in %t and %b, the address of array i in %a<i> and
of its element %t in %e<i>, and dynamic shared memory at %s. It may use %r, %rd, %rs, %f and %p.
"""

from dataclasses import replace

import numpy as np

from cutlass_conv.devices.base import Access, Address, Buffer, Launch
from cutlass_conv.devices.simulator import Simulator
from cutlass_conv.generator.arch import get_arch
from cutlass_conv.generator.build import Build

_KERNEL = """.version 8.8
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 dynamic[];
{preamble}
.visible .entry snippet(.param .align 128 .b8 params[{params_bytes}]) {tuning}
{{
.reg .b32 %t, %b, %s, %r<64>; .reg .b64 %a<8>, %e<8>, %rd<16>;
.reg .b16 %rs<16>; .reg .f32 %f<64>; .reg .pred %p<16>;
mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mov.u32 %s, dynamic;
{pointers}
{body}
ret;
}}
"""
# Tensor maps, if any, follow the pointers from here.
MAPS = 128


def words(values, dtype=np.uint32):
    """An array that is aligned for any access."""
    values = (
        np.zeros(values, dtype) if isinstance(values, int) else np.asarray(values).astype(dtype)
    )
    room = np.zeros(values.nbytes + 256, np.uint8)
    start = -room.ctypes.data % 256
    array = room[start : start + values.nbytes].view(dtype).reshape(values.shape)
    array[...] = values
    return array


def launch_on(arrays, access=None, maps=(), simulator=None, **changes):
    """`maps` holds the slot and the `TensorMap` of each tensor map."""
    slots = range(len(arrays))
    access = access or [Access.UPDATE] * len(arrays)
    launch = Launch(
        grid=(1, 1, 1),
        threads=32,
        shared_bytes=0,
        params=bytes(MAPS) + b"".join(simulator.encode(each) for _, each in maps),
        pointers=tuple(Address(8 * slot, slot, 0) for slot in slots),
        buffers=tuple(Buffer(slot, 0, arrays[slot].nbytes, access[slot]) for slot in slots),
        tensor_maps=tuple(Address(MAPS * i, slot, 0) for i, (slot, _) in enumerate(maps, 1)),
    )
    return replace(launch, **changes)


class Snippets:
    def __init__(self, folder):
        self.folder = folder

    def build(self, body, arrays=(), arch="sm_90", preamble="", tuning="", maps=0, registers=32):
        pointers = "\n".join(
            f"ld.param.u64 %a{i}, [params+{8 * i}]; mad.wide.u32 %e{i}, %t, {a.itemsize}, %a{i};"
            for i, a in enumerate(arrays)
        )
        size = MAPS * (1 + maps)
        parts = {"preamble": preamble, "tuning": tuning, "pointers": pointers, "body": body}
        (self.folder / "kernel.ptx").write_text(_KERNEL.format(params_bytes=size, **parts))
        return Build("snippet", get_arch(arch), self.folder, size, registers, 0)

    def __call__(
        self,
        body,
        *arrays,
        arch="sm_90",
        preamble="",
        tuning="",
        registers=32,
        shuffle=None,
        sm_count=None,
        maps=(),
        **launch,
    ):
        """Run `body` once, and return the simulator's counters."""
        simulator = Simulator(get_arch(arch), sm_count=sm_count, shuffle=shuffle)
        built = self.build(body, arrays, arch, preamble, tuning, len(maps), registers)
        prepared = launch_on(arrays, maps=maps, simulator=simulator, **launch)
        simulator.load(built).prepare(prepared)([array.ctypes.data for array in arrays], 0)
        return simulator.counters
