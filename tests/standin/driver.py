"""Building, loading and steering the stand-in library."""

import ctypes
import json
import platform
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from cuda.bindings import driver as cuda

from cutlass_conv.generator import cache, toolchain
from cutlass_conv.generator.arch import ARCHS

_FLAGS = ("-std=c++17", "-O1", "-Wall", "-fPIC", "-shared", "-Wl,-soname,libcuda.so.1")
_Observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p)

# All that a warm call may ask of the driver: nothing here syncs, allocates or loads.
CAPTURABLE = {
    "cuCtxGetCurrent",
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
    "cuTensorMapReplaceAddress",
    "cuLaunchKernelEx",
}


def library():
    here = Path(__file__).parent
    nvcc, gxx = toolchain.find_nvcc(), toolchain.find_host_compiler()

    def make(folder):
        includes = [f"-I{path}" for path in toolchain.cuda_headers(nvcc)]
        gxx.run([*_FLAGS, *includes, here / "libcuda.cpp", "-o", "libcuda.so.1", "-ldl"], folder)

    sources = [path.read_text() for path in (here / "libcuda.cpp", *sorted(here.glob("*.h")))]
    key = [*sources, *_FLAGS, nvcc.version, gxx.version, platform.machine()]
    return cache.entry("standin-driver", key, make) / "libcuda.so.1"


class Driver:
    """Two GPUs, an A100 and an H100 unless `set_gpu` says otherwise.

    Each of `calls` has `name`, `status`, `thread`, `context` (the current GPU, or -1), the call's
    own arguments, and on a refusal the rule that was `broken`. With `record=False` nothing is
    recorded and a call costs next to nothing, for timing the host side.
    """

    def __init__(self, *, record=True):
        self._library = ctypes.CDLL(str(library()))
        if ctypes.CDLL("libcuda.so.1")._handle != self._library._handle:
            raise RuntimeError("a real driver is loaded: make Driver() first in a new process")
        self._library.standin_stream.restype = ctypes.c_void_p
        self._observer = _Observer(self._record) if record else None
        self._library.standin_observe(self._observer)
        self._thread = threading.local()
        self.reset()

    def reset(self, version=13000):
        """Start again, uninitialised. Devices made before must not be used."""
        self.calls = []
        self._library.standin_reset(version)
        self.set_gpu(0, 80)
        self.set_gpu(1, 90)

    def set_gpu(self, index, capability, sm_count=None):
        like = ARCHS.get(f"sm_{capability}", ARCHS["sm_80"])
        limits = sm_count or like.sm_count, like.shared_per_block
        self._library.standin_gpu(index, *divmod(capability, 10), *limits)

    def stream(self, index):
        """The handle of a new stream on a GPU."""
        return self._library.standin_stream(index)

    def fail(self, function, status, after=0):
        """Let `after` calls of a driver function pass, and fail the next with this `CUresult`."""
        self._library.standin_fail(function.encode(), int(getattr(cuda.CUresult, status)), after)

    @property
    def current(self):
        """The GPU whose context is current on this thread, or -1."""
        return self._library.standin_current()

    @contextmanager
    def use(self, index):
        """As `torch.cuda.device` does."""
        cuda.cuInit(0)
        cuda.cuCtxPushCurrent(cuda.cuDevicePrimaryCtxRetain(index)[1])
        try:
            yield
        finally:
            cuda.cuCtxPopCurrent()

    @contextmanager
    def capture(self):
        """Refuse what a graph capture in the global mode would."""
        self._library.standin_capture(True)
        try:
            yield
        finally:
            self._library.standin_capture(False)

    def named(self, name):
        return [call for call in self.calls if call.name == name]

    @property
    def launches(self):
        """Accepted launches: `kernel`, `stream`, `grid`, `cluster`, `params` and so on."""
        return [call for call in self.named("cuLaunchKernelEx") if not call.status]

    @property
    def last_call(self):
        """This thread's last launch or encode."""
        return self._thread.last

    def _record(self, text):
        fields = {
            key: (bytes if key == "params" else tuple)(value) if isinstance(value, list) else value
            for key, value in json.loads(text).items()
        }
        call = SimpleNamespace(**fields, thread=threading.get_ident())
        self.calls.append(call)
        if call.name == "cuLaunchKernelEx" or call.name.startswith("cuTensorMapEncode"):
            self._thread.last = call
