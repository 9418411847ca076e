"""`cutlass-conv check`: every kernel family against float64, with a report fit for a bug report."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.errors import CompileError, DeviceError
from cutlass_conv.generator.build import build
from cutlass_conv.generator.catalogue import catalogue
from cutlass_conv.generator.progress import in_parallel, job_count
from cutlass_conv.generator.spec import KernelSpec
from cutlass_conv.ops.context import binding_for
from cutlass_conv.tools import installation
from cutlass_conv.tools.demo import gpu_or_simulator
from cutlass_conv.tools.kernel_checks import CASES, LARGE_CASES, check_kernel, kind_of

# Compiling is nearly all of the time. This leaves room within ten minutes for a slow machine.
_BUILD_SECONDS = 360


@dataclass(frozen=True)
class Outcome:
    kernel: str
    problems: int
    failures: Sequence[str]


def select(specs: Sequence[KernelSpec], jobs: int, quick: bool) -> list[KernelSpec]:
    """One kernel of each family and pass, then of each kind, then the rest, while time allows."""

    def firsts(keys: Iterable[object]) -> list[KernelSpec]:
        first: dict[object, KernelSpec] = {}
        for key, spec in zip(keys, specs, strict=True):
            first.setdefault(key, spec)
        return list(first.values())

    chosen = firsts(kind_of(spec)[:2] for spec in specs)
    left = _BUILD_SECONDS * jobs - sum(spec.build_seconds for spec in chosen)
    for spec in () if quick else (*firsts(map(kind_of, specs)), *specs):
        if spec not in chosen and spec.build_seconds <= left:
            chosen.append(spec)
            left -= spec.build_seconds
    return chosen


def outcomes(
    specs: Sequence[KernelSpec], device: torch.device, info: DeviceInfo
) -> Iterator[Outcome]:
    def try_to_build(spec: KernelSpec) -> None:
        with suppress(CompileError):  # it fails again below, where it is reported
            build(spec, info.arch)

    in_parallel(try_to_build, specs)
    cases = CASES + LARGE_CASES if device.type == "cuda" else CASES
    for spec in specs:
        try:
            yield Outcome(spec.name, *check_kernel(spec, device, info, cases))
        except Exception as error:  # whatever it is, the report is for telling of it
            yield Outcome(spec.name, 0, [f"{type(error).__name__}: {error}"])


def main(arch: str | None, report: Path, quick: bool = False, everything: bool = False) -> int:
    """The exit code: 1 if any kernel fails."""
    console, start = Console(highlight=False, markup=False, soft_wrap=True), time.monotonic()
    # Taken first, since a fault on the GPU leaves it unable to answer.
    facts = [f"- {name}: {text}" for name, text in installation.facts()]
    report.write_text("\n".join(["# cutlass-conv check", "", "It did not finish.", "", *facts, ""]))
    with gpu_or_simulator(arch, console) as device:
        if (binding := binding_for(torch.empty(0, device=device))) is None:
            raise DeviceError(f"no kernel runs on {device}")
        info = binding.device.info
        specs = catalogue(info.arch)
        jobs = job_count(max(spec.build_bytes for spec in specs))
        chosen = specs if everything else select(specs, jobs, quick)
        results = []
        for outcome in outcomes(chosen, device, info):
            results.append(outcome)
            console.print(f"{'FAILED' if outcome.failures else 'ok':6} {outcome.kernel}")

    failed = [outcome for outcome in results if outcome.failures]
    summary = (
        f"{len(results) - len(failed)} kernels passed on {info.name}, and "
        f"{len(failed)} failed, in {time.monotonic() - start:.0f} s."
    )
    if skipped := [spec.name for spec in specs if spec not in chosen]:
        summary += f" {len(skipped)} more were left out to save compile time: --all checks them."
    lines = ["# cutlass-conv check", "", summary, "", *facts]
    for outcome in failed:
        lines += ["", f"## {outcome.kernel} failed", "", "```", *outcome.failures, "```"]
    lines += ["", "| kernel | problems | result |", "|---|---|---|"]
    lines += [
        f"| {o.kernel} | {o.problems} | {'FAILED' if o.failures else 'ok'} |" for o in results
    ]
    lines += [f"| {name} | 0 | not run |" for name in skipped]
    report.write_text("\n".join(lines) + "\n")
    console.print(f"{summary}\nThe report is in {report}.")
    return 1 if failed else 0
