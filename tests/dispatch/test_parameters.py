"""Parameter structs: read from C++, filled in by name, and versioned."""

import hashlib
import struct
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cutlass_conv.devices.base import Access, Buffer
from cutlass_conv.dispatch.parameters import divisor, filler_of
from cutlass_conv.generator import toolchain
from cutlass_conv.generator.arch import ARCHS
from cutlass_conv.generator.structs import layout_of, read_layout
from cutlass_conv.kernels.registry import catalogue
from cutlass_conv.problem import Activation, Axis

HEADER = """
#include <cstddef>
#include <cstdint>
constexpr int kCount = 3;
enum class Activation : int { kNone, kLeakyRelu };
struct Divisor { int64_t value, multiplier, shift; int half(int n) const { return n / 2; } };
struct Axis { int64_t size, stride; static constexpr int kUnused = 1; };
struct alignas(128) Wide { uint64_t words[2]; };
template <class T, int kSize>
struct Run { int count; T at[kSize]; };
template <class Inner>
struct Params {
  using Own = Inner;
  const float *data, *other;
  Activation activation;
  alignas(int64_t) float slope;
  Divisor sides[kCount];
  Axis axis;
  template <class U> U method(U u) const { if (u) { return u; } return {}; }
  Wide wide;
  Inner inner;
};
"""
NAME = "Params<Run<double, 2>>"
LAYOUT, BUFFER = read_layout(HEADER, NAME), Buffer(0, 0, 4, Access.READ)
FIELDS = {
    "data": BUFFER,
    "other": None,
    "activation": Activation.LEAKY_RELU,
    "slope": 0.5,
    "sides": [1, 2, 3],
    "axis": Axis(5, 6, 7),
    "wide": None,
    "inner": {"count": 2, "at": [1, 2.5]},
}


def offsets(layout, path="", start=0):
    for name, (offset, member) in layout.members.items():
        inner = f"{path}[{name}]" if isinstance(name, int) else f"{path}.{name}"
        yield inner, start + offset, member
        yield from offsets(member, inner, start + offset)


def test_the_compiler_lays_a_struct_out_as_we_read_it():
    checks = [f"offsetof(P, {path[1:]}) == {offset}" for path, offset, _ in offsets(LAYOUT)]
    assert len(checks) > 25
    lines = [f"static_assert({check});" for check in (*checks, f"sizeof(P) == {LAYOUT.size}")]
    source = "\n".join([HEADER, f"using P = {NAME};", *lines])
    command = [toolchain.find_host_compiler().path, "-std=c++17", "-fsyntax-only", "-xc++", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_the_order_of_the_values_does_not_matter():
    packed, buffers = bytearray(LAYOUT.size), []
    filler_of(LAYOUT)(dict(reversed(FIELDS.items())), packed, 0, buffers)
    assert buffers == [(0, BUFFER)]
    assert struct.unpack_from("2Qi4xf4xq", packed) == (0, 0, 1, 0.5, 1)
    assert struct.unpack_from("2q", packed, 104) == (5, 1)
    assert struct.unpack_from("i2d", packed, 256) == (2, 1, 2.5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"slopes": 1}, "slopes"),
        ({"inner": {"count": 2}}, "inner.*at"),
        ({"sides": [1, 2]}, "sides"),
        ({"data": 4096}, "data is a pointer"),
        ({"inner": {"count": BUFFER, "at": None}}, "count is a int"),
        ({"inner": {"count": 0.5, "at": None}}, "count is a int"),
        ({"activation": Activation.SILU}, "activation"),
        ({"axis": (5, 1)}, "axis"),
    ],
)
def test_a_value_that_does_not_match_its_field_is_named(change, named):
    with pytest.raises(TypeError, match=named):
        filler_of(LAYOUT)(FIELDS | change, bytearray(LAYOUT.size), 0, [])


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_a_divisor_is_exact_and_its_multiplier_fits_32_bits(value, n):
    _, multiplier, shift = divisor(value).values()
    assert multiplier < 2**32
    for number in (n, value - 1, value, (2**31 - 1) // value * value - 1, 2**31 - 1):
        assert number * multiplier >> shift == number // value


# By header and interface version: a digest of its kernels' parameters and threads.
INTERFACES = {
    ("depthwise/sliding.h", 3): "3031ba3d2010",
    ("depthwise/stencil.h", 3): "b5c916a4cd2f",
    ("depthwise/wgrad.h", 3): "9db42b1ee343",
    ("hopper/kernel.h", 5): "dede90c25b69",
    ("int8_fp8/kernel.h", 6): "22652616d3eb",
    ("int8_fp8/quantize.h", 6): "0412d7705642",
    ("int8_fp8/stem.h", 1): "39d98161289c",
    ("int8_fp8/wgmma.h", 1): "e148e16753d2",
    ("mma/kernel.h", 5): "e2f64dddf6a0",
    ("movement/copy.h", 2): "7e934e2276de",
    ("movement/reduce.h", 3): "615f9f5fb3ed",
    ("rounding/direct.h", 1): "e3010fdaa621",
    ("rounding/direct.h", 2): "dfb8e1f9aec9",
    ("rounding/general_pass.h", 1): "d1806f189945",
    ("rounding/general_sums.h", 1): "9bedefce5dc2",
    ("rounding/mma.h", 1): "e3010fdaa621",
    ("rounding/mma.h", 2): "dfb8e1f9aec9",
    ("rounding/pass.h", 1): "97454f48a708",
    ("rounding/pass.h", 2): "3abc815bd2b3",
    ("rounding/simt.h", 1): "e3010fdaa621",
    ("rounding/simt.h", 2): "dfb8e1f9aec9",
    ("stem/mma_sync.h", 3): "2d489b0528c1",
    ("stem/wgmma.h", 3): "2f98470d6f98",
}


def test_an_interface_never_changes_under_one_version():
    """Bundles rely on it. If this fails, raise the spec's `interface`, and enter the new digest."""
    described = {}
    for spec in (spec for arch in ARCHS.values() for spec in catalogue(arch)):
        fields = [
            (at, one.code, one.enumerators) for _, at, one in offsets(layout_of(*spec.parameters))
        ]
        key = spec.parameters[0], spec.interface
        described.setdefault(key, set()).add(f"{fields} {spec.threads}")
    found = {
        key: hashlib.sha256(str(sorted(texts)).encode()).hexdigest()[:12]
        for key, texts in described.items()
    }
    assert found == INTERFACES
