"""Building every kernel that a run needs, side by side, before anything is timed."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.generator.spec import KernelSpec
from cutlass_conv.ops.operator import OPERATORS
from cutlass_conv.tools.bench.contest import Case


def kernels_for(cases: Iterable[Case], info: DeviceInfo) -> list[KernelSpec]:
    planner = _Planner(info)
    for case in cases:
        with suppress(Exception):  # it happens again when the case runs, and gets its row
            with planner:
                case.fake_run()
            planner.kernels += case.other_kernels()
    return list(dict.fromkeys(planner.kernels))


class _Planner(TorchDispatchMode):
    def __init__(self, info: DeviceInfo) -> None:
        super().__init__()
        self.info, self.kernels = info, list[KernelSpec]()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a fused module would run unfused

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in OPERATORS and not isinstance(
            plan := OPERATORS[func].plan(self.info, *args), str
        ):
            self.kernels += plan.kernels
        return func(*args, **(kwargs or {}))
