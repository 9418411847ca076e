"""`cutlass-conv bench`. Importing this package, or `command`, does not import torch."""

from __future__ import annotations

from pathlib import Path


def main(batch: int, dtype: str, csv: Path | None) -> int:
    """Time ResNet-50's layers beside cuDNN, and return the exit status."""
    from cutlass_conv.tools.bench.command import benchmark
    from cutlass_conv.tools.bench.selection import select

    chosen = select(
        suites=["layers"], networks=["resnet50"], batches=[batch], layouts=["nhwc"], dtype=dtype
    )
    return benchmark(chosen, csv)
