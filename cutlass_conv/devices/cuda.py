"""A GPU, through the driver API. It shares PyTorch's context, and so its memory and streams."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache
from typing import Any

from cuda.bindings import driver

from cutlass_conv.devices.base import (
    TENSOR_MAP_BYTES,
    Device,
    DeviceInfo,
    Dim3,
    Kernel,
    Launch,
    Launcher,
    TensorMap,
)
from cutlass_conv.errors import DeviceError
from cutlass_conv.generator.arch import arch_of_gpu
from cutlass_conv.generator.build import Build
from cutlass_conv.generator.bundle import active_bundle
from cutlass_conv.generator.toolchain import build_for_driver, find_nvcc, how_to_get_nvcc

# The first driver series for each major release of CUDA.
_DRIVER_SERIES = {12: 525, 13: 580}
_FIXES = {
    "CUDA_ERROR_NO_DEVICE": "Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA does not survive a fork: start workers with 'spawn'.",
    "CUDA_ERROR_STUB_LIBRARY": "Take the toolkit's stubs folder out of LD_LIBRARY_PATH.",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "Reboot, or reinstall the NVIDIA driver.",
    "CUDA_ERROR_OUT_OF_MEMORY": "Call torch.cuda.empty_cache(), or cutlass_conv.warmup() earlier.",
    "CUDA_ERROR_ILLEGAL_ADDRESS": "An earlier kernel faulted: CUDA_LAUNCH_BLOCKING=1 shows which.",
}
# PyTorch's stream 0. A plain 0 can mean another stream, by a setting of cuda-python's.
_LEGACY_STREAM = 1
_TENSOR_MAP_ALIGNMENT = 64
# The first driver whose graphs can hold a programmatic dependent launch.
_CAPTURES_EARLY_STARTS = (12, 3)


def driver_version() -> str:
    """The newest CUDA release that the driver supports, such as "13.0"."""
    return "{}.{}".format(*_driver_release())


def gpu_count() -> int:
    """According to the driver, whatever PyTorch sees. It is 0 with no driver that works."""
    try:
        _driver_release()
        _call("cuInit", 0)
        return _call("cuDeviceGetCount")
    except DeviceError:
        return 0


class CudaDevice(Device):
    """The GPU that PyTorch calls `cuda:index`. No context is made until a kernel is loaded."""

    def __init__(self, index: int) -> None:
        _check_driver()
        _call("cuInit", 0)
        count = _call("cuDeviceGetCount")
        if not 0 <= index < count:
            raise DeviceError(
                f"there is no cuda:{index}: {count} GPUs are visible. Check CUDA_VISIBLE_DEVICES."
            )
        self.index = index
        self._handle = _call("cuDeviceGet", index)
        self._encoders: dict[str, Any] = {}
        name = _call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{end}") for end in ("MAJOR", "MINOR"))
        sm_count = self._attribute("MULTIPROCESSOR_COUNT")
        self.info = DeviceInfo(name, arch_of_gpu(name, major, minor), sm_count)
        self._kernels: dict[Build, _CudaKernel] = {}
        self._loading = threading.Lock()

    def load(self, build: Build) -> Kernel:
        with self._loading:
            if build not in self._kernels:
                self._kernels[build] = self._load(build)
            return self._kernels[build]

    def encode(self, tensor_map: TensorMap) -> bytes:
        name, box = _encoder_of(tensor_map)
        encoder = self._encoders.get(name) or self._encoders.setdefault(
            name, _driver_function(name)
        )
        memory, out = _aligned(bytes(TENSOR_MAP_BYTES))
        with self._current():
            status = encoder(
                ctypes.c_void_p(out),
                tensor_map.data_type,
                len(tensor_map.dims),
                ctypes.c_void_p(tensor_map.address),
                _array(ctypes.c_uint64, tensor_map.dims),
                _array(ctypes.c_uint64, tensor_map.strides),
                *box,
                _array(ctypes.c_uint32, tensor_map.element_strides),
                tensor_map.interleave,
                tensor_map.swizzle,
                tensor_map.l2_promotion,
                tensor_map.oob_fill,
            )
        if status:
            raise _error(driver.CUresult(status), f"{name} of {tensor_map}")
        # Drivers up to 13.1 set a bit that lets Blackwell read beyond a tensor of under 128 KiB.
        # Hopper ignores it. Later CUTLASS releases and Triton clear it likewise.
        if _span(tensor_map) < 128 * 1024 and _driver_release() <= (13, 1):
            memory.cast("Q")[1] &= ~(1 << 21)
        return bytes(memory)

    def _load(self, build: Build) -> _CudaKernel:
        # Modules are never unloaded: a captured graph may outlive every plan that used them.
        about = f"{build.name} on cuda:{self.index}"
        attribute = driver.CUfunction_attribute
        with self._current(), _outside_capture():
            module = _call("cuModuleLoadData", build.cubin.read_bytes(), about=about)
            function = _call("cuModuleGetFunction", module, build.name.encode(), about=about)
            # The opt-in is a ceiling and reserves nothing. Raised all the way, once, it cannot be
            # lowered by one plan under another.
            static = attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            shared_limit = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
            shared_limit -= _call("cuFuncGetAttribute", static, function, about=about)
            _call("cuFuncSetAttribute", function, dynamic, shared_limit, about=about)
        return _CudaKernel(build, function, self._context, shared_limit, about)

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _call("cuDeviceGetAttribute", attribute, self._handle)

    @cached_property
    def _context(self) -> driver.CUcontext:
        return _call("cuDevicePrimaryCtxRetain", self._handle)

    @contextmanager
    def _current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")


class _CudaKernel(Kernel):
    def __init__(
        self,
        build: Build,
        function: driver.CUfunction,
        context: driver.CUcontext,
        shared_limit: int,
        about: str,
    ) -> None:
        self.build, self.function, self.context, self.about = build, function, context, about
        self.may_start_early = _driver_release() >= _CAPTURES_EARLY_STARTS
        self._shared_limit = shared_limit

    def prepare(self, launch: Launch) -> Launcher:
        self._check(launch)
        return _Launcher(self, launch).run

    def _check(self, launch: Launch) -> None:
        """Only what the driver cannot see for itself, or would report as a bare invalid value."""
        size = len(launch.params)
        if size != self.build.params_bytes:
            raise DeviceError(
                f"{self.about} takes {self.build.params_bytes} bytes of parameters, not {size}"
            )
        if launch.shared_bytes > self._shared_limit:
            raise DeviceError(
                f"{self.about} asks for {launch.shared_bytes} bytes of shared memory, "
                f"and a block may have {self._shared_limit}"
            )
        for kind, places, width, alignment in (
            ("pointer", launch.pointers, 8, 8),
            ("tensor map", launch.tensor_maps, TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT),
        ):
            for place in places:
                if place.position % alignment or not 0 <= place.position <= size - width:
                    raise DeviceError(
                        f"{self.about} has a {kind} at byte {place.position}, which must be a "
                        f"multiple of {alignment} and lie within {size} bytes of parameters"
                    )


class _Launcher:
    """Each image size keeps a hundred of these, so it gives the garbage collector few objects."""

    def __init__(self, kernel: _CudaKernel, launch: Launch) -> None:
        self.kernel, self.params = kernel, launch.params
        self.grid, self.cluster, self.threads = launch.grid, launch.cluster, launch.threads
        self.shared_bytes = launch.shared_bytes
        self.starts_early = launch.starts_early and kernel.may_start_early
        self.pointers = tuple([(at.position // 8, at.slot, at.offset) for at in launch.pointers])
        self.tensor_maps = tuple([(at.position, at.slot, at.offset) for at in launch.tensor_maps])
        # The driver reads a frame with the GIL released, so each call takes one for itself. A pool
        # suits DataParallel better than a thread-local, as it starts new threads for every batch.
        self._idle = [_Frame(self)]

    def run(self, bases: Sequence[int], stream: int) -> None:
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = _Frame(self)
        words, kernel = frame.words, self.kernel
        for word, slot, offset in self.pointers:
            words[word] = bases[slot] + offset
        if stream != frame.stream:
            frame.config.hStream = stream or _LEGACY_STREAM
            frame.stream = stream
        status, current = driver.cuCtxGetCurrent()
        if status:
            raise _error(status, f"cuCtxGetCurrent before {self}")
        # The current context is also PyTorch's current device, so it must be put back.
        borrowed = current != kernel.context
        if borrowed and (status := driver.cuCtxPushCurrent(kernel.context)[0]):
            raise _error(status, f"cuCtxPushCurrent before {self}")
        try:
            for i, (_, slot, offset) in enumerate(self.tensor_maps):
                address = bases[slot] + offset
                if status := driver.cuTensorMapReplaceAddress(frame.tensor_maps[i], address)[0]:
                    raise _error(status, f"cuTensorMapReplaceAddress to {address:#x} for {self}")
            if status := driver.cuLaunchKernelEx(frame.config, kernel.function, frame.table, 0)[0]:
                raise _error(status, str(self))
        finally:
            if borrowed and (failure := driver.cuCtxPopCurrent()[0]) and not status:
                raise _error(failure, f"cuCtxPopCurrent after {self}")
        self._idle.append(frame)

    def __str__(self) -> str:
        return (
            f"the launch of {self.kernel.about} (grid {self.grid}, cluster {self.cluster}, "
            f"{self.threads} threads, {self.shared_bytes} bytes of shared memory)"
        )


class _Frame:
    """One launch as the driver reads it. The driver has copied it all when the launch returns."""

    __slots__ = ("config", "stream", "table", "tensor_maps", "words")

    def __init__(self, launch: _Launcher) -> None:
        # The table of arguments has one pointer, which follows the parameters.
        memory, address = _aligned(launch.params + bytes(8))
        self.words, self.table = memory.cast("Q"), address + len(memory) - 8
        self.words[-1] = address
        self.tensor_maps = tuple([driver.CUtensorMap(address + at[0]) for at in launch.tensor_maps])
        self.stream: int | None = None
        config = self.config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes = launch.shared_bytes
        if attributes := _attributes(launch.cluster, launch.starts_early):
            config.attrs, config.numAttrs = attributes, len(attributes)


@cache
def _attributes(cluster: Dim3, starts_early: bool) -> list[driver.CUlaunchAttribute]:
    """A configuration takes copies of them."""
    names, found = driver.CUlaunchAttributeID, []
    if cluster != (1, 1, 1):
        found.append(attribute := driver.CUlaunchAttribute())
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sides = attribute.value.clusterDim
        sides.x, sides.y, sides.z = cluster
    if starts_early:
        found.append(attribute := driver.CUlaunchAttribute())
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    return found


@contextmanager
def _outside_capture() -> Iterator[None]:
    """Let a first call load its kernels during graph capture. A load is no part of the graph."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = _call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", before)


def _aligned(content: bytes) -> tuple[memoryview, int]:
    """A copy in whole 8-byte words, aligned as cuda.h aligns a tensor map, and its address."""
    size = -(-len(content) // 8) * 8
    storage = bytearray(size + TENSOR_MAP_BYTES)
    address = ctypes.addressof(ctypes.c_char.from_buffer(storage))
    skip = -address % TENSOR_MAP_BYTES
    memory = memoryview(storage)[skip : skip + size]
    memory[: len(content)] = content
    return memory, address + skip


def _driver_function(name: str) -> Any:
    """cuda-python's own wrappers encode into a Python object, which lacks the alignment that the
    driver asks for. So it finds the function, and we call that on memory of our own."""
    address, _ = _call("cuGetProcAddress", name.encode(), 12000, 0)
    if not address:
        raise DeviceError(f"the driver has no {name}: update the NVIDIA driver")
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


def _encoder_of(tensor_map: TensorMap) -> tuple[str, list[Any]]:
    """The driver's function for a tensor map, and the arguments that describe its box."""
    rank, lower, upper = len(tensor_map.dims), tensor_map.lower_corner, tensor_map.upper_corner
    lengths = {"strides": rank - 1, "element_strides": rank, "box": rank}
    if lower is None and upper is None:
        name, box = "cuTensorMapEncodeTiled", [_array(ctypes.c_uint32, tensor_map.box)]
    else:
        lengths |= {"box": 2, "lower_corner": rank - 2, "upper_corner": rank - 2}
        corners = [_array(ctypes.c_int, corner or ()) for corner in (lower, upper)]
        name, box = "cuTensorMapEncodeIm2col", [*corners, *_array(ctypes.c_uint32, tensor_map.box)]
    # The driver takes bare pointers, and would read past the end of a short array.
    for field, length in lengths.items():
        if len(getattr(tensor_map, field) or ()) != length:
            raise DeviceError(f"{field} must have {length} values at rank {rank}: {tensor_map}")
    return name, box


@lru_cache(maxsize=256)
def _array(element: Any, values: tuple[int, ...]) -> Any:
    array = (element * len(values))(*values)
    if list(array) != list(values):
        raise DeviceError(f"a tensor map cannot hold {values} as {element.__name__}")
    return array


def _span(tensor_map: TensorMap) -> int:
    """A lower bound on a tensor's bytes: taking a large tensor for a small one is safe."""
    steps = zip(tensor_map.dims, (1, *tensor_map.strides), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _driver_release() -> tuple[int, int]:
    try:
        status, version = driver.cuDriverGetVersion()
    except RuntimeError as error:  # cuda-python found no library, or one from before CUDA 12
        raise DeviceError(
            f"no usable NVIDIA driver was found. Install driver {_DRIVER_SERIES[13]} or later (in "
            "a container, pass --gpus all), or run on the CPU with cutlass_conv.simulate()."
        ) from error
    if status:
        raise _error(status, "cuDriverGetVersion")
    return version // 1000, version % 1000 // 10


def _check_driver() -> None:
    """A cubin loads on any driver of its compiler's major release, or of a later one."""
    major, _ = _driver_release()
    build_for_driver(major)
    if (bundle := active_bundle()) is not None:
        version, where = bundle.nvcc, f"for the bundle {bundle.folder}"
        other = f"make the bundle with an nvcc of CUDA {major}"
    else:
        nvcc = find_nvcc()
        version, where = nvcc.version, f"at {nvcc.path}"
        other = how_to_get_nvcc()
    if major < (needed := int(version.partition(".")[0])):
        series = _DRIVER_SERIES.get(needed, f"one for CUDA {needed}")
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {driver_version()}, and kernels built by nvcc "
            f"{version} {where} need CUDA {needed}. Update the driver to {series} or "
            f"later, or {other}."
        )


def _call(name: str, *arguments: object, about: str = "") -> Any:
    """Call the driver, and return what follows the status: a lone result, or a list of them."""
    status, *results = getattr(driver, name)(*arguments)
    if status:
        raise _error(status, f"{name} for {about}" if about else name)
    return results[0] if len(results) == 1 else results


def _error(status: driver.CUresult, what: str) -> DeviceError:
    failed, text = driver.cuGetErrorString(status)
    reason = "" if failed else f" ({text.decode()})"
    fix = _FIXES.get(status.name, "")
    return DeviceError(f"{what} failed with {status.name}{reason}. {fix}".rstrip())
