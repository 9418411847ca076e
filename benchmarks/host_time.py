"""Host time of a warm call, launch included, against the stand-in driver.

Run it from the checkout: python -m benchmarks.host_time
"""

import platform
import time
from collections.abc import Callable
from typing import Any

from tests.standin.driver import Driver

CALLS, ROUNDS = 200, 40


def fastest(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Microseconds of CPU time for each call: the best of many interleaved rounds."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start = time.process_time()
            for _ in range(CALLS):
                call()
            best[name] = min(best[name], (time.process_time() - start) / CALLS * 1e6)
    return best


def main() -> None:
    driver = Driver(record=False)  # before torch, which must not find a real driver first
    import torch

    import cutlass_conv as cc
    from cutlass_conv.devices.cuda import CudaDevice
    from cutlass_conv.ops.context import bind

    def channels_last(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.half, memory_format=torch.channels_last)

    def allocate(*_: Any) -> torch.Tensor:
        return channels_last(1, 64, 8, 8)

    library = torch.library.Library("yardstick", "DEF")
    library.define(
        "conv2d(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, "
        "int[] dilation, int groups) -> Tensor"
    )
    library.impl("conv2d", allocate, "CPU")
    yardstick = torch.ops.yardstick.conv2d

    x, w, dy = channels_last(1, 64, 8, 8), channels_last(64, 64, 3, 3), channels_last(1, 64, 8, 8)
    leaves = x.clone().requires_grad_(), w.clone().requires_grad_()
    rest = None, (1, 1), (1, 1), (1, 1), 1

    def forward_and_backward() -> None:
        cc.conv2d(*leaves, *rest).backward(dy)
        leaves[0].grad = leaves[1].grad = None

    calls = {
        "Library.impl op that only allocates": lambda: yardstick(x, w, *rest),
        "conv2d": lambda: cc.conv2d(x, w, *rest),
        "conv2d, recording for backward": lambda: cc.conv2d(*leaves, *rest),
        "conv2d and its backward": forward_and_backward,
    }
    device = CudaDevice(0)
    with driver.use(0), bind(device), cc.strict():
        with cc.trace() as ran:
            calls["conv2d and its backward"]()
        times = fastest(calls)
    print(
        f"CPU time measured on the host ({platform.machine()}, torch {torch.__version__}), through "
        f"cuda-python\nto a stand-in driver: the best of {ROUNDS} rounds of {CALLS} calls. Forward "
        f"is one launch, and\nbackward {len(ran.launches) - 1}. The last row includes PyTorch's "
        "autograd engine.\n"
    )
    print("| call | µs | times the first |\n|---|---:|---:|")
    for name, micros in times.items():
        print(f"| {name} | {micros:.1f} | {micros / next(iter(times.values())):.2f} |")


if __name__ == "__main__":
    main()
