"""Host time and memory that a training step spends on an image size that it has not seen.

It is all that a first call does beyond a warm one: planning, and binding to the stand-in driver.
Run it from the checkout: python -m benchmarks.new_sizes
"""

import functools
import gc
import itertools
import platform
import random
import resource
import statistics
import time
from pathlib import Path
from typing import Any

from tests.standin.driver import Driver

MODELS, BATCH, SIZES, RUNS = ("resnet50", "mobilenet_v2"), 16, 40, 5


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


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def _forget_sizes() -> None:
    """Empty our bounded caches. The others hold what no size changes, such as kernels."""
    for one in gc.get_objects():
        is_cache = type(one) is functools._lru_cache_wrapper and one.cache_info().maxsize
        if is_cache and one.__module__.startswith("cutlass_conv"):
            one.cache_clear()


def main() -> None:
    driver = Driver(record=False)  # before torch, which must not find a real driver first
    import cutlass_conv as cc
    from cutlass_conv.devices.cuda import CudaDevice
    from cutlass_conv.ops.context import Binding
    from cutlass_conv.tools.zoo import named_model

    draw, keys = random.Random(0).randrange, itertools.count()
    sizes = [(draw(200, 1000), draw(200, 1000)) for _ in range(SIZES)]

    def milliseconds(calls: list[tuple[Any, Any]], binding: Binding) -> float:
        start = time.thread_time()
        for operator, call in calls:
            operator._prepare((next(keys),), binding, call)
        return (time.thread_time() - start) * 1e3

    print(
        f"Measured on the host ({platform.machine()}): CPU time for each of {SIZES} random sizes "
        f"of 200 to 1,000 a side, in fp16,\nchannels-last, at batch {BATCH}. The kernels are "
        f"loaded first. The sizes are then met {RUNS} times, with all\nthat depends on a size "
        "forgotten before each run. A size counts with its quickest run, since this\nhost's speed "
        "varies. The last mean is of all runs, with the pauses of Python's garbage collector.\n"
    )
    print("| model | GPU | median ms | slowest ms | mean ms of all runs | kB that are kept |")
    print("|---|---|---:|---:|---:|---:|")
    for name, index in itertools.product(MODELS, (1, 0)):
        model = cc.convert(named_model(name).train().to("meta").half(), channels_last=True)
        binding, runs = Binding(CudaDevice(index), int), []
        steps = [calls_of(model, *size) for size in sizes]
        with driver.use(index):
            for _ in range(1 + RUNS):
                _forget_sizes()
                runs.append([milliseconds(calls, binding) for calls in steps])
                if len(runs) == 1:
                    before = _resident_bytes()
        kept = (_resident_bytes() - before) / RUNS / SIZES / 1e3
        times = list(map(min, *runs[1:]))
        figures = statistics.median(times), max(times), statistics.mean(itertools.chain(*runs[1:]))
        cells = name, binding.device.info.arch.name, *(f"{one:.0f}" for one in (*figures, kept))
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
