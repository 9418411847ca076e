"""The encoders' limits, each at its edge."""

from dataclasses import replace

import pytest

from cutlass_conv.devices.base import TensorMap
from cutlass_conv.devices.simulator import Simulator
from cutlass_conv.devices.simulator.tensor_maps import violations
from cutlass_conv.errors import DeviceError
from cutlass_conv.generator.arch import get_arch

F16 = 6


def tiled(rank, **changes):
    plain = TensorMap(F16, 1024, (64,) * rank, (4096,) * (rank - 1), (16,) * rank, (1,) * rank)
    return replace(plain, **changes)


def im2col(rank, **changes):
    corners = dict.fromkeys(("lower_corner", "upper_corner"), (0,) * (rank - 2))
    return tiled(rank, **{"box": (16, 32), **corners, **changes})


@pytest.mark.parametrize(
    ("base", "name", "good", "bad", "message"),
    [
        (tiled(2), "data_type", 12, 16, "data_type is 16"),
        (tiled(3), "interleave", 1, 3, "interleave is 3"),
        (tiled(2), "interleave", 0, 1, "the rank is 2"),
        (tiled(2), "swizzle", 6, 7, "swizzle is 7"),
        (tiled(2), "l2_promotion", 3, 4, "l2_promotion is 4"),
        (tiled(2), "oob_fill", 1, 2, "oob_fill is 2"),
        (tiled(2, oob_fill=1), "data_type", F16, 1, "needs a float type"),
        (tiled(2), "address", 16, 8, "the address 0x8"),
        (tiled(2), "dims", (1, 2**32), (1, 2**32 + 1), "dims"),
        (tiled(2), "dims", (1, 1), (0, 1), "dims"),
        (tiled(2), "strides", (144,), (136,), "strides"),
        (tiled(2), "strides", (2**40 - 16,), (2**40,), "strides"),
        (tiled(2), "strides", (128,), (-128,), "strides"),
        (tiled(2), "strides", (128,), (128, 128), "must have 1 entries"),
        (tiled(2), "box", (8, 256), (8, 257), "sides from 1 to 256"),
        (tiled(2), "box", (8, 1), (8, 0), "sides from 1 to 256"),
        (tiled(2), "box", (24, 1), (20, 1), "multiple of 16"),
        (tiled(2), "element_strides", (1, 8), (1, 9), "element_strides"),
        (tiled(2), "element_strides", (1, 1), (0, 1), "element_strides"),
        (tiled(2, swizzle=1), "box", (16, 1), (24, 1), "swizzle's 32"),
        (tiled(2, swizzle=2), "box", (32, 1), (40, 1), "swizzle's 64"),
        (im2col(4, swizzle=3), "box", (64, 1), (72, 1), "swizzle's 128"),
        (tiled(3, interleave=2), "swizzle", 1, 0, "needs the 32-byte swizzle"),
        (tiled(3, interleave=2, swizzle=1), "address", 32, 16, "multiple of 32"),
        (tiled(3, interleave=2, swizzle=1), "strides", (32, 64), (32, 48), "multiples of 32"),
        (im2col(4), "box", (256, 1), (264, 1), "256 channels"),
        (im2col(4), "box", (8, 1024), (8, 1025), "1024 pixels"),
        (im2col(3), "lower_corner", (-32768,), (-32769,), "-32768 to 32767"),
        (im2col(4), "lower_corner", (0, -128), (0, -129), "-128 to 127"),
        (im2col(4), "upper_corner", (127, 0), (128, 0), "-128 to 127"),
        (im2col(5), "upper_corner", (0, 0, 15), (0, 0, 16), "-16 to 15"),
        (im2col(4), "upper_corner", (0, -63), (0, -64), "empty box"),
        (im2col(4), "upper_corner", (0, 0), None, "must have 2 entries"),
    ],
)
def test_a_limit(base, name, good, bad, message):
    assert not list(violations(replace(base, **{name: good})))
    with pytest.raises(DeviceError, match=f"invalid tensor map: .*{message}"):
        Simulator(get_arch("sm_90")).encode(replace(base, **{name: bad}))


def test_ranks():
    assert [rank for rank in range(8) if not list(violations(tiled(rank)))] == [1, 2, 3, 4, 5]
    assert [rank for rank in range(8) if not list(violations(im2col(rank)))] == [3, 4, 5]


@pytest.mark.parametrize(
    "changes", [{"interleave": 1}, {"swizzle": 4}, {"swizzle": 3}, {"data_type": 13}]
)
def test_valid_maps_that_it_cannot_run_are_refused(changes):
    with pytest.raises(DeviceError, match="the simulator lacks"):
        Simulator(get_arch("sm_90")).encode(tiled(3, **changes))


def test_older_gpus_have_none():
    assert len(Simulator(get_arch("sm_90")).encode(tiled(2))) == 128
    with pytest.raises(DeviceError, match="need sm_90"):
        Simulator(get_arch("sm_89")).encode(tiled(2))
