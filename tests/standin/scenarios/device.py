"""The CUDA device against the stand-in, with no planner and no torch."""

import ctypes
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
from cuda.bindings import driver as cuda

from cutlass_conv.devices.base import Address, DeviceInfo
from cutlass_conv.devices.cuda import CudaDevice, driver_version
from cutlass_conv.errors import DeviceError
from cutlass_conv.generator.arch import ARCHS
from cutlass_conv.generator.build import build
from tests.standin.driver import CAPTURABLE
from tests.standin.probe import (
    IM2COL,
    MAP_POSITIONS,
    PARAMS_BYTES,
    STATIC_SHARED,
    TILED,
    Probe,
    load_probe,
    probe_launch,
)
from tests.standin.relay import RelayDevice, received_map

A100, H100 = 0, 1
BASES = (0x7F00_0000_1000, 0x7F00_0000_8000)


def launcher(index, with_maps=False, **changes):
    device = CudaDevice(index)
    maps = [device.encode(TILED), device.encode(IM2COL)] if with_maps else []
    return load_probe(device).prepare(probe_launch(maps, **changes))


def map_addresses(call):
    return [struct.unpack_from("Q", call.params, position)[0] for position in MAP_POSITIONS]


def test_a_device_describes_itself_without_making_a_context(driver):
    driver.set_gpu(1, 103, sm_count=114)
    assert CudaDevice(0).info == DeviceInfo("Stand-in 0", ARCHS["sm_80"], 108)
    assert CudaDevice(1).info == DeviceInfo("Stand-in 1", ARCHS["sm_100"], 114)
    assert not driver.named("cuDevicePrimaryCtxRetain")


def test_the_driver_version_needs_no_initialisation(driver):
    driver.reset(version=13020)
    assert driver_version() == "13.2"
    assert not driver.named("cuInit")


def test_an_old_driver_names_the_fix(driver):
    driver.reset(version=11080)
    with pytest.raises(DeviceError, match=r"CUDA 11\.8.*nvcc 13\..*Update the driver to 580"):
        CudaDevice(0)


def test_a_later_driver_will_do(driver):
    driver.reset(version=14000)
    launcher(A100)(BASES, 0)
    assert len(driver.launches) == 1


def test_an_unsupported_gpu_names_the_fix(driver):
    driver.set_gpu(0, 61)
    with pytest.raises(DeviceError, match=r"Stand-in 0 has compute capability 6\.1.*revert"):
        CudaDevice(0)


def test_a_missing_gpu_names_the_fix(driver):
    for index in (-1, 2):
        with pytest.raises(DeviceError, match=f"no cuda:{index}: 2 GPUs.*CUDA_VISIBLE_DEVICES"):
            CudaDevice(index)
    driver.fail("cuInit", "CUDA_ERROR_NO_DEVICE")
    with pytest.raises(DeviceError, match=r"CUDA_ERROR_NO_DEVICE.*nvidia-smi"):
        CudaDevice(0)


def test_each_call_sends_its_own_pointers_and_stream(driver):
    launch = probe_launch(grid=(5, 3, 2), threads=32, shared_bytes=1000)
    run = load_probe(CudaDevice(A100)).prepare(launch)
    side = driver.stream(A100)
    sent = [(BASES, 0), ((16, 32), side), (BASES, side), ((48, 2**63), 0)]
    for bases, stream in sent:
        run(bases, stream)
    assert [(got.params, got.stream) for got in driver.launches] == [
        (struct.pack("QQq296x", first, second + 16, 7), stream) for (first, second), stream in sent
    ]
    for got in driver.launches:
        assert (got.kernel, got.grid, got.cluster) == ("probe", (5, 3, 2), (1, 1, 1))
        assert (got.threads, got.shared_bytes) == (32, 1000)


def test_what_the_driver_receives_computes_the_right_values(driver):
    values, out = (ctypes.c_int * 128)(*range(128)), (ctypes.c_int * 132)()
    run = load_probe(RelayDevice(driver, A100)).prepare(probe_launch())
    run((ctypes.addressof(values), ctypes.addressof(out)), 0)
    assert out[:] == [0] * 4 + [*range(70, 6, -1), *range(134, 70, -1)]


@pytest.mark.parametrize("current", [-1, A100, H100])
def test_work_uses_its_own_context_and_leaves_the_current_one(driver, current):
    with driver.use(current) if current >= 0 else nullcontext():
        run = launcher(H100, with_maps=True)
        assert driver.current == current
        run(BASES, 0)
        assert driver.current == current
        driver.fail("cuLaunchKernelEx", "CUDA_ERROR_LAUNCH_FAILED")
        with pytest.raises(DeviceError):
            run(BASES, 0)
        assert driver.current == current
    assert [got.context for got in driver.launches] == [H100]


def test_a_launch_in_the_current_context_takes_two_driver_calls(driver):
    run = launcher(A100)
    with driver.use(A100):
        driver.calls.clear()
        run(BASES, 0)
        assert [call.name for call in driver.calls] == ["cuCtxGetCurrent", "cuLaunchKernelEx"]


def test_threads_share_a_launcher(driver):
    run = launcher(H100, with_maps=True)
    streams = [driver.stream(H100) for _ in range(4)]

    def work(stream):
        for _ in range(25):
            run((stream << 4, stream << 5), stream)
        return driver.current

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, streams)) == [-1] * 4
    assert sorted(got.stream for got in driver.launches) == sorted(streams * 25)
    for got in driver.launches:
        first, second = got.stream << 4, got.stream << 5
        assert struct.unpack_from("QQ", got.params) == (first, second + 16)
        assert map_addresses(got) == [first, second + 32]


def test_racing_threads_load_a_build_once(driver):
    device = CudaDevice(A100)
    with ThreadPoolExecutor(4) as pool:
        kernels = set(pool.map(device.load, [build(Probe(), device.info.arch)] * 4))
    assert len(kernels) == len(driver.named("cuModuleLoadData")) == 1


def test_a_first_call_may_be_captured_and_a_warm_one_only_launches(driver):
    stream = driver.stream(H100)
    with driver.capture():
        run = launcher(H100, with_maps=True)
        run(BASES, stream)
        driver.calls.clear()
        run(BASES, stream)
    assert {call.name for call in driver.calls} == CAPTURABLE
    default = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    assert cuda.cuThreadExchangeStreamCaptureMode(default)[1] == default


@pytest.mark.parametrize("index", [A100, H100])
def test_a_block_may_have_all_the_shared_memory_and_no_more(driver, index):
    device = CudaDevice(index)
    kernel, most = load_probe(device), device.info.arch.shared_per_block - STATIC_SHARED
    large = kernel.prepare(probe_launch(shared_bytes=most))
    kernel.prepare(probe_launch(shared_bytes=256))(BASES, 0)
    large(BASES, 0)
    assert [got.shared_bytes for got in driver.launches] == [256, most]
    with pytest.raises(DeviceError, match=f"asks for {most + 1} bytes.*may have {most}"):
        kernel.prepare(probe_launch(shared_bytes=most + 1))


def test_a_cluster_launch(driver):
    launcher(H100, grid=(4, 4, 3), cluster=(2, 4, 1))(BASES, 0)
    assert [(got.grid, got.cluster) for got in driver.launches] == [((4, 4, 3), (2, 4, 1))]


@pytest.mark.parametrize(
    ("index", "changes", "status"),
    [
        (A100, {"grid": (0, 1, 1)}, "INVALID_VALUE"),
        (A100, {"grid": (2**31, 1, 1)}, "INVALID_VALUE"),
        (A100, {"grid": (1, 65536, 1)}, "INVALID_VALUE"),
        (A100, {"threads": 65}, "INVALID_VALUE"),
        (A100, {"cluster": (2, 1, 1)}, "INVALID_CLUSTER_SIZE"),
        (H100, {"grid": (3, 1, 1), "cluster": (2, 1, 1)}, "INVALID_CLUSTER_SIZE"),
        (H100, {"grid": (16, 1, 1), "cluster": (16, 1, 1)}, "INVALID_CLUSTER_SIZE"),
    ],
)
def test_a_launch_beyond_the_limits_raises_with_its_shape(driver, index, changes, status):
    shape = re.escape(str(probe_launch(**changes).grid))
    with pytest.raises(DeviceError, match=f"probe on cuda:{index} .grid {shape}.*_{status}"):
        launcher(index, **changes)(BASES, 0)
    assert not driver.launches


def test_another_gpus_stream_or_build_is_refused(driver):
    with pytest.raises(DeviceError, match="CUDA_ERROR_INVALID_HANDLE"):
        launcher(A100)(BASES, driver.stream(H100))
    with pytest.raises(DeviceError, match="CUDA_ERROR_NO_BINARY_FOR_GPU"):
        CudaDevice(H100).load(build(Probe(), ARCHS["sm_80"]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"params": bytes(PARAMS_BYTES - 8)}, "takes 320 bytes of parameters, not 312"),
        ({"params": bytes(PARAMS_BYTES + 8)}, "takes 320 bytes of parameters, not 328"),
        ({"pointers": (Address(4, 0, 0),)}, "pointer at byte 4"),
        ({"pointers": (Address(-8, 0, 0),)}, "pointer at byte -8"),
        ({"pointers": (Address(320, 0, 0),)}, "pointer at byte 320"),
        ({"tensor_maps": (Address(32, 0, 0),)}, "tensor map at byte 32.*multiple of 64"),
        ({"tensor_maps": (Address(256, 0, 0),)}, "tensor map at byte 256"),
    ],
)
def test_parameters_that_do_not_fit_the_build_are_refused(driver, changes, message):
    with pytest.raises(DeviceError, match=message):
        launcher(A100, **changes)


@pytest.mark.parametrize("tensor_map", [TILED, IM2COL, replace(TILED, address=2**47)])
def test_an_encoder_receives_every_argument(driver, tensor_map):
    device = CudaDevice(H100)
    # Several, as memory may be aligned by luck.
    assert {len(device.encode(tensor_map)) for _ in range(8)} == {128}
    assert received_map(driver.last_call) == tensor_map


@pytest.mark.parametrize(
    ("tensor_map", "message"),
    [
        (replace(TILED, address=0x1008), "EncodeTiled of .*address=4104.*INVALID_VALUE"),
        (replace(TILED, strides=(136,)), "EncodeTiled.*INVALID_VALUE"),
        (replace(TILED, box=(128, 8)), "EncodeTiled.*INVALID_VALUE"),
        (replace(IM2COL, element_strides=(1, 9, 1, 1)), "EncodeIm2col.*INVALID_VALUE"),
        (replace(IM2COL, lower_corner=(-129, 0)), "EncodeIm2col.*INVALID_VALUE"),
        (replace(TILED, strides=()), "strides must have 1 values at rank 2"),
        (replace(IM2COL, upper_corner=None), "upper_corner must have 2 values"),
        (replace(TILED, box=(64, 2**32 + 8)), "cannot hold"),
    ],
)
def test_a_bad_tensor_map_raises(driver, tensor_map, message):
    with pytest.raises(DeviceError, match=message):
        CudaDevice(H100).encode(tensor_map)


def test_the_simulator_can_be_given_the_tensor_maps_that_the_driver_received(driver):
    device, maps = RelayDevice(driver, H100), [TILED, replace(IM2COL, oob_fill=0)]
    launch = probe_launch([device.encode(each) for each in maps])
    load_probe(device.cuda).prepare(launch)(BASES, 0)
    params = device.for_simulator(driver.launches[0].params, launch.tensor_maps)
    moved = [replace(maps[0], address=BASES[0]), replace(maps[1], address=BASES[1] + 32)]
    assert params[MAP_POSITIONS[0] :] == b"".join(map(device.simulator.encode, moved))


@pytest.mark.parametrize(
    ("version", "rows", "reads_ahead"),
    [(13010, 1023, False), (13010, 1025, True), (13020, 1023, True)],
)
def test_old_drivers_do_not_read_beyond_a_small_tensor(driver, version, rows, reads_ahead):
    driver.reset(version)
    encoded = CudaDevice(H100).encode(replace(TILED, dims=(64, rows)))
    assert struct.unpack_from("2Q", encoded) == (TILED.address, reads_ahead << 21)


def test_tensor_maps_follow_each_calls_addresses(driver):
    run = launcher(H100, with_maps=True)
    run(BASES, 0)
    run((0x100, 0x200), 0)
    expected = [[BASES[0], BASES[1] + 32], [0x100, 0x220]]
    assert [map_addresses(got) for got in driver.launches] == expected
    with pytest.raises(DeviceError, match=r"ReplaceAddress to 0x108 .*INVALID_VALUE"):
        run((0x108, 0x200), 0)
    assert len(driver.launches) == 2


def test_every_status_is_checked(driver):
    """Fails each call of a whole session in turn."""
    launcher(H100, with_maps=True)(BASES, 0)
    names = [call.name for call in driver.calls]
    assert len(set(names)) == 19
    for place, name in enumerate(names):
        driver.reset()
        driver.fail(name, "CUDA_ERROR_UNKNOWN", after=names[:place].count(name))
        # On a thread of its own, as a failed pop leaves a context behind.
        with ThreadPoolExecutor(1) as pool:
            error = pool.submit(lambda: launcher(H100, with_maps=True)(BASES, 0)).exception()
        assert isinstance(error, DeviceError), f"call {place}, {name}: {error!r}"
        assert "CUDA_ERROR_UNKNOWN (the stand-in's text for 999)" in str(error)


def test_the_stand_in_refuses_what_the_device_must_avoid(driver):
    image = build(Probe(), ARCHS["sm_80"]).cubin.read_bytes()
    config, params = cuda.CUlaunchConfig(), ctypes.create_string_buffer(PARAMS_BYTES)
    table = ctypes.c_void_p(ctypes.addressof(params))
    config.gridDimX = config.gridDimY = config.gridDimZ = 1
    config.blockDimX = config.blockDimY = config.blockDimZ = 1
    config.hStream = cuda.CU_STREAM_LEGACY

    def launch(shared_bytes=0):
        config.sharedMemBytes = shared_bytes
        return cuda.cuLaunchKernelEx(config, function, ctypes.addressof(table), 0)[0].name

    with driver.use(A100):
        function = cuda.cuModuleGetFunction(cuda.cuModuleLoadData(image)[1], b"probe")[1]
        assert launch(48 * 1024 - STATIC_SHARED) == "CUDA_SUCCESS"
        assert launch(48 * 1024) == "CUDA_ERROR_INVALID_VALUE"
        with driver.use(H100):
            assert launch() == "CUDA_ERROR_INVALID_HANDLE"
        with driver.capture():
            assert launch() == "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT"
            for status, *_ in (cuda.cuModuleLoadData(image), cuda.cuCtxSynchronize()):
                assert status.name == "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"
    assert launch() == "CUDA_ERROR_INVALID_CONTEXT"
