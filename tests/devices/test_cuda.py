"""Runs the scenarios in `tests/standin`, each in a process whose only driver is the stand-in."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from cutlass_conv.devices import cuda
from cutlass_conv.errors import DeviceError

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["device", "convolution"])
def test_scenarios(name):
    options = ["-q", "--tb=short", "--noconftest", "-p", "tests.standin.plugin"]
    options += ["-p", "no:cacheprovider", f"tests/standin/scenarios/{name}.py"]
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    # The harder case: with it, cuda-python's stream 0 is not PyTorch's.
    env["CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM"] = "1"
    command = [sys.executable, "-m", "pytest", *options]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("ask", [cuda.driver_version, lambda: cuda.CudaDevice(0)])
def test_no_driver_names_the_fix(ask, monkeypatch):
    def no_library():
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    # Where there is no driver, cuda-python's own error is the one under test.
    with suppress(RuntimeError):
        cuda.driver.cuDriverGetVersion()
        monkeypatch.setattr(cuda.driver, "cuDriverGetVersion", no_library)
    with pytest.raises(DeviceError, match=r"no usable NVIDIA driver.*580.*simulate"):
        ask()
