"""How fast the simulator runs ResNet-50's layers, and what one small call costs.

Run it with `python benchmarks/simulator_rate.py`. It measures the host, and says nothing of a GPU.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import torch

import cutlass_conv as cc

# Architecture, dtype, then N, C, H and W, K, and the filter's side.
LAYERS = (
    ("sm_80", torch.float16, 32, 128, 28, 128, 3),
    ("sm_80", torch.float16, 32, 256, 56, 64, 1),
    ("sm_80", torch.float16, 1, 256, 14, 256, 3),
    ("sm_80", torch.float32, 32, 128, 28, 128, 3),
    ("sm_75", torch.float16, 32, 128, 28, 128, 3),
    ("sm_75", torch.float32, 8, 128, 28, 128, 3),
    ("sm_90", torch.float16, 32, 128, 28, 128, 3),
    ("sm_90", torch.float16, 32, 256, 56, 64, 1),
)


def seconds(call: Callable[[], object], repeats: int = 1) -> tuple[float, float]:
    """The least CPU time and the least wall time of a call, over three runs."""
    runs = []
    for _ in range(3):
        cpu, wall = time.process_time(), time.perf_counter()
        for _ in range(repeats):
            call()
        runs.append((time.process_time() - cpu, time.perf_counter() - wall))
    return min(run[0] for run in runs) / repeats, min(run[1] for run in runs) / repeats


def layer(dtype: torch.dtype, n: int, c: int, side: int, k: int, r: int) -> Callable[[], object]:
    x, weight = (
        torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in ((n, c, side, side), (k, c, r, r))
    )
    return partial(cc.conv2d, x, weight, padding=r // 2)


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'arch':6} {'layer':30} {'GMAC/s a core':>13} {'in all':>7}  kernel")
    for arch, dtype, n, c, side, k, r in LAYERS:
        call = layer(dtype, n, c, side, k, r)
        with cc.simulate(arch), cc.strict():
            with cc.trace() as ran:
                call()
            cpu, wall = seconds(call)
        work = n * side * side * k * c * r * r / 1e9
        name = f"{n}x{c}x{side}x{side} to {k}, {r}x{r}"
        kernels = ", ".join(launch.kernel for launch in ran.launches)
        print(f"{arch:6} {name:30} {work / cpu:13.1f} {work / wall:7.1f}  {kernels}")
    with cc.simulate("sm_80"), cc.strict():
        call = layer(torch.float16, 1, 8, 4, 8, 1)
        call()
        print(f"one call of a single block: {seconds(call, 200)[0] * 1e6:.0f} us of CPU time")


if __name__ == "__main__":
    main()
