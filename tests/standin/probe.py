"""The spec and a launch of `probe.cu`, for testing a device with no planner above it."""

import struct
from dataclasses import dataclass, replace
from pathlib import Path

from cutlass_conv.devices.base import Access, Address, Buffer, Launch, TensorMap
from cutlass_conv.generator.build import build
from cutlass_conv.generator.spec import KernelSpec

PARAMS_BYTES = 320
STATIC_SHARED = 1024
MAP_POSITIONS = (64, 192)

# fp16, with 128-byte rows and swizzle. The second is NHWC 2x9x7x64 under a strided, padded filter.
TILED = TensorMap(6, 0x1000, (64, 100), (128,), (64, 8), (1, 1), swizzle=3, l2_promotion=2)
IM2COL = TensorMap(
    *(6, 0x2000, (64, 7, 9, 2), (128, 896, 8064), (64, 128), (1, 2, 3, 1)),
    swizzle=3,
    oob_fill=1,
    lower_corner=(-1, -2),
    upper_corner=(0, -3),
)


@dataclass(frozen=True)
class Probe(KernelSpec):
    family = "probe"
    name = "probe"
    threads = 64

    def source(self):
        return Path(__file__).with_suffix(".cu").read_text()


def probe_launch(maps=(), **changes):
    """Two blocks that read slot 0, add 7, and write 16 bytes into slot 1.

    Tensor map `i` of the encoded `maps` points `32 * i` bytes into slot `i`.
    """
    params = struct.pack("16xq40x256s", 7, b"".join(maps))
    launch = Launch(
        grid=(2, 1, 1),
        threads=64,
        shared_bytes=256,
        params=params,
        pointers=(Address(0, 0, 0), Address(8, 1, 16)),
        buffers=(Buffer(0, 0, 512, Access.READ), Buffer(1, 16, 512, Access.WRITE)),
        tensor_maps=tuple(Address(MAP_POSITIONS[i], i, 32 * i) for i in range(len(maps))),
    )
    return replace(launch, **changes)


def load_probe(device):
    return device.load(build(Probe(), device.info.arch))
