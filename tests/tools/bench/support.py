"""Clocks and networks for running the benchmark with no GPU. Their times mean nothing."""

import time

import torch
from torch import nn

from cutlass_conv.tools.bench.harness import Harness, cases_of
from cutlass_conv.tools.bench.networks import Layer, Network
from cutlass_conv.tools.bench.results import Label, Machine, Row, Status
from cutlass_conv.tools.bench.selection import Selection
from cutlass_conv.tools.bench.timing import Clock, CudaClock

MACHINE = Machine("Made-up H100", "2.11.0", "13.0", "91900", "4.2.0", "0.1.0", "2026-01-01")


class HostClock(Clock):
    name = "no GPU: a host clock"
    device = torch.device("cpu")
    cache_bytes = 1
    sample_seconds = 0

    def __init__(self, now=time.perf_counter):
        self.now, self.uses = now, []

    def seconds(self, work, repeats):
        self.uses.append("events")
        return self._timed(work, repeats)

    def busy_seconds(self, works):
        self.uses.append("profiler")
        return [self._timed(work, 1) for work in works]

    def capture(self, work):
        result = work()
        return lambda: result.copy_(work()), result

    def synchronize(self):
        pass

    def release_memory(self):
        pass

    def _timed(self, work, repeats):
        start = self.now()
        for _ in range(repeats):
            work()
        return (self.now() - start) / repeats


def clock_for(device):
    return CudaClock() if device.type == "cuda" else HostClock()


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(16, 5))

    def forward(self, x):
        x = self.first(x)
        return self.head(torch.relu(x + self.second(x)).mean((2, 3)))


TINY = Network("tiny", (Layer(8, 16, 7, 3, 2, 1), Layer(16, 16, 4, 1)), Tiny)


def tiny(**changes):
    usual = {"networks": (TINY,), "batches": (2,), "layouts": ("nhwc",), "compiled": ()}
    usual["rounded_shapes"] = (2, 32, 4, 5), (20, 32, 3, 3)
    usual["decoders"] = ()
    return Selection(**usual | {"suites": ("layers",), "rounds": 2} | changes)


def rows_of(selection, clock, **options):
    rows = []
    Harness(selection, clock, rows.append, **options).run(cases_of(selection))
    return rows


def statuses(rows):
    """Those that each contestant had."""
    names = dict.fromkeys(row.contestant for row in rows)
    return {name: {row.status for row in rows if row.contestant == name} for name in names}


def layer_label(case, step="fprop", batch=128):
    return Label("layers", "resnet50", case, step, batch, "nhwc", "fp16")


def timed(label, contestant, microseconds, mode="graph", spread=0.01):
    quartiles = microseconds * (1 - spread), microseconds * (1 + spread)
    return Row(label, contestant, mode, Status.OK, microseconds, *quartiles, 9, 2, 1e-4)
