import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from cutlass_conv.devices.simulator import Simulator
from cutlass_conv.generator.arch import ARCHS
from cutlass_conv.ops.context import bind
from tests.deployment.serving import launched, model


def test_forks(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.deployment.forking"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"SCRATCH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def test_eight_threads_make_their_first_calls_at_once():
    network, start = model(), threading.Barrier(8)

    def call(thread):
        start.wait(60)
        with torch.no_grad():
            return launched(network, (1 + thread % 2, 3, 4, 4))

    with bind(Simulator(ARCHS["sm_80"])), ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(8)))
