"""What many tests share."""

import torch

from cutlass_conv.ops.context import override
from cutlass_conv.planning.request import Options
from cutlass_conv.tools.exactness import RESULTS, mismatches, run_case


def assert_exact(case, device="cpu", results=RESULTS):
    """Run a `Case` on our kernels, demand float64's results, and return the trace."""
    found, ran = run_case(case, device, results)
    assert set(found) == set(results)
    assert not mismatches(case, found), (case, kernels(ran))
    assert ran.launches or not any(t.numel() for t in found.values())
    return ran


def kernels(ran):
    return [launch.kernel for launch in ran.launches]


def pinned(*names):
    return override(Options(pinned=frozenset(names)))


def integers(*shape, dtype=torch.float16, device="cpu"):
    """Values from -2 to 2, whose sums are exact."""
    return torch.randint(-2, 3, shape).to(device, dtype)
