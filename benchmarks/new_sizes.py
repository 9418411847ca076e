"""Host time and memory that a training step spends on an image size that it has not seen.

It is all that a first call does beyond a warm one: planning, and binding to the stand-in driver.
Run it from the checkout: python -m benchmarks.new_sizes
"""

import platform
import random
import statistics
import sys
import time
from typing import Any

from tests.standin.driver import Driver

MODELS, BATCH, SIZES = ("resnet50", "mobilenet_v2"), 16, 20


def calls_of(model: Any, height: int, width: int) -> list[tuple[Any, Any]]:
    """The distinct calls of our operators in one step, on meta tensors."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from cutlass_conv.ops.operator import OPERATORS

    found = {}

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: tuple = (), named: Any = None) -> Any:
            if func in OPERATORS:
                key = repr([(t.shape, t.stride()) if torch.is_tensor(t) else t for t in args])
                found[key] = OPERATORS[func], OPERATORS[func].named(*args)
            return func(*args, **(named or {}))

    x = torch.empty(BATCH, height, width, 3, dtype=torch.half, device="meta").movedim(-1, 1)
    with Recording():
        model(x).sum().backward()
    return list(found.values())


def main() -> None:
    driver = Driver(record=False)  # before torch, which must not find a real driver first
    import cutlass_conv as cc
    from cutlass_conv.devices.cuda import CudaDevice
    from cutlass_conv.ops.context import Binding
    from cutlass_conv.tools.zoo import named_model

    print(
        f"CPU time measured on the host ({platform.machine()}): fp16, channels-last, batch {BATCH}, "
        f"{SIZES} random sizes of 200 to 1,000 a side.\n"
    )
    print("| model | GPU | median ms | most ms |\n|---|---|---:|---:|")
    sizes = random.Random(0)
    for name in MODELS:
        model = cc.convert(named_model(name).train().to("meta").half(), channels_last=True)
        for index in map(int, sys.argv[1:] or (1, 0)):
            device, times = CudaDevice(index), []
            binding = Binding(device, int)
            with driver.use(index):
                for _ in range(SIZES + 1):
                    calls = calls_of(model, *(sizes.randrange(200, 1000) for _ in range(2)))
                    start = time.thread_time()
                    for i, (operator, call) in enumerate(calls):
                        operator._prepare((len(times), i), binding, call)
                    times.append((time.thread_time() - start) * 1e3)
            middle, most = statistics.median(times[1:]), max(times[1:])
            print(f"| {name} | {device.info.arch.name} | {middle:.0f} | {most:.0f} |")


if __name__ == "__main__":
    main()
