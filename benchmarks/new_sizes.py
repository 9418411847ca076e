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
from collections.abc import Iterator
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

    def run(steps: list[list], binding: Binding, binds: bool) -> Iterator[float]:
        _forget_sizes()
        for calls in steps:
            start = time.thread_time()
            for operator, call in calls:
                if binds:
                    operator._prepare((next(keys),), binding, call)
                else:
                    operator.plan(binding.device.info, *call)
            yield (time.thread_time() - start) * 1e3

    print(
        f"Measured on the host ({platform.machine()}): CPU time in ms for each of {SIZES} random "
        f"sizes of 200 to 1,000 a side, in fp16,\nchannels-last, at batch {BATCH}. The kernels are "
        f"loaded first. The sizes are then met {RUNS} times, with all that\ndepends on a size "
        "forgotten before each run, so the slowest size has to rank every layer's routes. A size\n"
        "counts with its quickest run, since this host's speed varies twofold. The mean is of all "
        "runs, with the\npauses of Python's garbage collector.\n"
    )
    both = "planning: median | slowest | with binding: median | slowest"
    print(f"| model | GPU | {both} | mean | kB that are kept |")
    print("|---|---|---:|---:|---:|---:|---:|---:|")
    for name, index in itertools.product(MODELS, (1, 0)):
        model = cc.convert(named_model(name).train().to("meta").half(), channels_last=True)
        binding, steps = Binding(CudaDevice(index), int), [calls_of(model, *one) for one in sizes]
        with driver.use(index):
            list(run(steps, binding, True))
            before = _resident_bytes()
            runs = [list(run(steps, binding, binds)) for binds in (False, True) * RUNS]
        figures = []
        for alike in (runs[::2], runs[1::2]):
            times = list(map(min, *alike))
            figures += statistics.median(times), max(times)
        figures.append(statistics.mean(itertools.chain(*runs[1::2])))
        figures.append((_resident_bytes() - before) / RUNS / SIZES / 1e3)
        cells = name, binding.device.info.arch.name, *(f"{one:.0f}" for one in figures)
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
