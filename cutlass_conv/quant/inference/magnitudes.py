"""A histogram of a layer's inputs, and the range that each method of `calibrate` takes from it."""

from __future__ import annotations

import torch
from torch import Tensor

from cutlass_conv.quant.inference.encoding import Encoding

METHODS = ("max", "percentile", "mse")
# A bin is the leading bits of an fp32 magnitude, so bins are 0.2% wide at any scale, and the
# batches are needed only once.
_DROPPED_BITS = 14
_BINS = 2 ** (31 - _DROPPED_BITS)
# The ranges that "mse" tries: so many for each halving, down to 2^-12 of the peak.
_TRIES_PER_OCTAVE, _OCTAVES = 32, 12


class Magnitudes:
    """Those of all the values that were added. Without a histogram it knows only the extremes."""

    def __init__(self, has_histogram: bool) -> None:
        self.low = self.high = 0.0
        self.is_reused = False  # whether one batch gave the layer several inputs
        self._counts = torch.zeros(_BINS * has_histogram, dtype=torch.int64, device="cpu")

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def add(self, values: Tensor, low: float, high: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)
        if len(self._counts):
            bins = values.float().abs().view(torch.int32).flatten() >> _DROPPED_BITS
            self._counts += torch.bincount(bins, minlength=_BINS).cpu()

    def range_by(self, method: str, percentile: float, encoding: Encoding) -> float:
        """The magnitude that is to get the largest code."""
        # Zero has a code whatever the range, so the many after a ReLU must not count.
        bins = self._counts[1:].nonzero().flatten() + 1
        if method == "max" or not len(bins):
            return self.peak
        counts = self._counts[bins]
        if method == "percentile":
            is_enough = counts.cumsum(0).double() >= percentile / 100 * int(counts.sum())
            return min(self.peak, float(_start_of(bins[is_enough][0] + 1)))
        values = _start_of(bins)
        peaks = self.peak / 2 ** torch.arange(0, _OCTAVES, 1 / _TRIES_PER_OCTAVE, device="cpu")
        scales = encoding.scale_for(peaks)[:, None]
        errors = (encoding.decode(encoding.encode(values, scales)) * scales - values) / self.peak
        return float(peaks[(errors.square() * counts).sum(1).argmin()])


def _start_of(bins: Tensor) -> Tensor:
    return (bins << _DROPPED_BITS).int().view(torch.float32)
