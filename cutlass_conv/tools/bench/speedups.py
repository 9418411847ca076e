"""From times to speedups, their geometric means, and the targets that those are held to."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

from cutlass_conv.tools.bench.results import Label, Row, Status

TARGET_GPU = "H100"
TARGET_SETTING = (128, "nhwc", "fp16")
# By suite, model, contestant and baseline.
TARGETS = {
    ("layers", "", "cutlass", "cudnn"): 1.0,
    ("inference", "resnet50", "cutlass_fused", "cudnn"): 2.0,
    ("inference", "resnet50", "cutlass_fused", "compile"): 1.3,
    ("decoders", "image_decoder", "cutlass_fused", "compile"): 1.5,
    ("decoders", "wan_decoder", "cutlass_fused", "compile"): 1.5,
    ("training", "resnet50", "cutlass_fused", "compile"): 1.2,
    ("precision", "level 2", "cutlass", "unfold"): 50.0,
    ("precision", "level 3", "cutlass", "unfold"): 10.0,
}


@dataclass(frozen=True)
class Match:
    """One of ours against one baseline, in one case and mode."""

    ours: Row
    baseline: Row

    @property
    def speedup(self) -> float | None:
        """The baseline's time over ours, or None unless both were right and were timed."""
        if self.ours.status is not Status.OK or self.baseline.status is not Status.OK:
            return None
        return _time(self.baseline.median_us) / _time(self.ours.median_us)

    @property
    def is_loss(self) -> bool:
        return self.speedup is not None and self.speedup < 1

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest speedup between the two timings' quartiles."""
        ours, baseline = self.ours, self.baseline
        return _time(baseline.q1_us) / _time(ours.q3_us), _time(baseline.q3_us) / _time(ours.q1_us)

    @property
    def is_within_spread(self) -> bool:
        return self.bounds[0] <= 1 <= self.bounds[1]


class Group(NamedTuple):
    """What one mean covers: a whole model, or all of a suite's layers in one pass."""

    suite: str
    model: str
    step: str
    batch: int
    layout: str
    dtype: str
    ours: str
    baseline: str

    @property
    def target(self) -> float | None:
        has_own_setting = self.suite == "precision"
        batch = TARGET_SETTING[0] if self.suite == "decoders" else self.batch  # which is always 1
        if not has_own_setting and (batch, self.layout, self.dtype) != TARGET_SETTING:
            return None
        return TARGETS.get((self.suite, self.model, self.ours, self.baseline))


def matches(rows: Iterable[Row]) -> list[Match]:
    cases: dict[tuple[Label, str], list[Row]] = defaultdict(list)
    for row in rows:
        cases[row.label, row.mode].append(row)
    return [
        Match(ours, baseline)
        for rivals in cases.values()
        for ours in rivals
        for baseline in rivals
        if ours.is_ours and not baseline.is_ours
    ]


def groups(rows: Iterable[Row]) -> dict[Group, list[Match]]:
    found: dict[Group, list[Match]] = defaultdict(list)
    for match in matches(rows):
        label, names = match.ours.label, (match.ours.contestant, match.baseline.contestant)
        model = label.case if label.is_model else ""
        setting = label.step, label.batch, label.layout, label.dtype
        found[Group(label.suite, model, *setting, *names)].append(match)
    return found


def ratio_text(speedup: float) -> str:
    """Rounded down, so that no loss reads as 1.00x."""
    return f"{math.floor(speedup * 100 + 1e-9) / 100:.2f}x"


def mean_speedup(among: Iterable[Match], mode: str) -> float | None:
    speedups = [m.speedup for m in among if m.ours.mode == mode and m.speedup is not None]
    return geometric_mean(speedups) if speedups else None


def verdict(group: Group, among: Sequence[Match], gpu: str) -> str:
    """A target is met only on its own GPU, in every mode that ran, with no case left out."""
    if group.target is None:
        return ""
    if any(match.ours.status is Status.WRONG for match in among):
        return "WRONG RESULTS"
    if TARGET_GPU not in gpu:
        return f"for an {TARGET_GPU}"
    means = {mode: mean_speedup(among, mode) for mode in {match.ours.mode for match in among}}
    missed = sorted(mode for mode, mean in means.items() if (mean or math.inf) < group.target)
    if missed:
        return "missed" if len(missed) == len(means) else f"missed ({', '.join(missed)})"
    return "met" if all(match.speedup for match in among) else "incomplete"


def _time(microseconds: float | None) -> float:
    assert microseconds is not None
    return microseconds
