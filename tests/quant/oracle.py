"""Reduced-precision convolution as the manual defines it: one value at a time, in exact fractions.

It shares no code with the package. NaN and the infinities are floats, and all else is a Fraction.
"""

import math
from collections import Counter
from fractions import Fraction
from itertools import product

import torch

from cutlass_conv.quant import DynamicFixedPoint, FloatFormat

STAGES = ("input", "weight", "product", "partial_sum", "accumulator", "output", "grad")
WORD = 2**32
TWO = Fraction(2)


def next_key():
    return torch.randint(-(2**31), 2**31, (), dtype=torch.int32).item() % WORD


def uniform(key, stage, step, element):
    def mix(x):
        x %= WORD
        x = (x ^ x >> 16) * 0x85EBCA6B % WORD
        return (x ^ x >> 13) * 0xC2B2AE35 % WORD

    salt = mix(mix(key + STAGES.index(stage) * 0x9E3779B1) + step)
    return Fraction(2 * (mix(element * 0x9E3779B1 ^ salt) >> 16) + 1, 2**17)


def exact(value):
    return Fraction(value) if math.isfinite(value) else value


def exponent_of(value):
    guess = value.numerator.bit_length() - value.denominator.bit_length()
    return guess - (abs(value) < TWO**guess)


def limits(format):
    if not isinstance(format, FloatFormat):
        step, half = TWO**-format.frac_bits, 2 ** (format.bits - 1)
        return -half * step, (half - 1) * step
    # The last code that is a number.
    codes = 2**format.man_bits
    last = 2**format.exp_bits * codes - 1 - (codes if format.infinities else 1)
    high = (1 + Fraction(last % codes, codes)) * TWO ** (last // codes - bias_of(format))
    return -high, high


def bias_of(format):
    return 2 ** (format.exp_bits - 1) - 1


def round_to(value, format, random=None):
    """The rounded value, and whether it overflowed."""
    low, high = limits(format)
    if isinstance(value, float):
        if math.isnan(value) or format.overflow == "wrap":
            return math.nan, False
    else:
        if isinstance(format, FloatFormat):
            step = TWO ** (max(exponent_of(value), 1 - bias_of(format)) - format.man_bits)
        else:
            step = TWO**-format.frac_bits
        to_integer = {
            "nearest_even": round,
            "toward_zero": math.trunc,
            "floor": math.floor,
            "stochastic": lambda x: math.floor(x + random()),
        }[format.rounding]
        value = to_integer(value / step) * step
    if low <= value <= high:
        return value, False
    if format.overflow == "wrap":
        return (value - low) % (-2 * low) + low, True
    if format.overflow == "infinity":
        return math.copysign(math.inf, value), True
    return min(max(value, low), high), True


def stored(value, dtype):
    if dtype is torch.float64:
        return float(value)
    return float(round_to(value, FloatFormat(8, 23, overflow="infinity"))[0])


class Oracle:
    """`fixed` gives the format that each dynamic stage has now."""

    def __init__(self, precision, key=0, fixed=None):
        self.precision, self.key, self.fixed = precision, key, fixed or {}
        self.seen, self.overflowed, self.peaks = Counter(), Counter(), Counter()

    def round(self, stage, value, element, step=0):
        if (format := getattr(self.precision, stage)) is None:
            return value
        if isinstance(format, DynamicFixedPoint):
            format = self.fixed[stage]
        if not isinstance(value, float):
            self.peaks[stage] = max(self.peaks[stage], abs(value))
        result, overflowed = round_to(
            value, format, lambda: uniform(self.key, stage, step, element)
        )
        self.seen[stage] += 1
        self.overflowed[stage] += overflowed
        return value if stage == "grad" and isinstance(value, float) else result

    def tensor(self, stage, tensor):
        """By index, with the channels last."""
        tensor = tensor.detach().permute(0, 2, 3, 1)
        pairs = zip(product(*map(range, tensor.shape)), tensor.flatten().tolist(), strict=True)
        return {at: self.round(stage, exact(value), i) for i, (at, value) in enumerate(pairs)}

    def rounded(self, stage, tensor):
        values = [float(value) for value in self.tensor(stage, tensor).values()]
        n, c, h, w = tensor.shape
        return torch.tensor(values, dtype=torch.float64).view(n, h, w, c).permute(0, 3, 1, 2)

    def conv2d(self, x, w, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
        inputs, weights = self.tensor("input", x), self.tensor("weight", w)
        filters, channels, *taps = w.shape
        chunk = self.precision.chunk or channels
        sizes = [
            (x.shape[2 + i] + 2 * padding[i] - dilation[i] * (taps[i] - 1) - 1) // stride[i] + 1
            for i in range(2)
        ]
        shape, results = (len(x), *sizes, filters), []
        for element, (n, p, q, k) in enumerate(product(*map(range, shape))):
            first = k // (filters // groups) * channels
            total, products, chunks = Fraction(0), 0, 0
            for r, s in product(*map(range, taps)):
                row = p * stride[0] - padding[0] + r * dilation[0]
                column = q * stride[1] - padding[1] + s * dilation[1]
                for start in range(0, channels, chunk):
                    partial = Fraction(0)
                    for c in range(start, min(start + chunk, channels)):
                        term = inputs.get((n, row, column, first + c), 0) * weights[k, r, s, c]
                        partial += self.round("product", term, element, products)
                        products += 1
                    total += self.round("partial_sum", partial, element, chunks)
                    total = self.round("accumulator", total, element, chunks)
                    chunks += 1
            total += 0 if bias is None else exact(bias[k].item())
            results.append(stored(self.round("output", total, element), x.dtype))
        return torch.tensor(results, dtype=x.dtype).view(shape).permute(0, 3, 1, 2)
