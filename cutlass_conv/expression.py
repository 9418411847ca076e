"""A pointwise expression over a convolution's sum, as plain data.

Its text, such as `1;mul y t0;add v0 c0;return v1`, is a version and then a statement for each
value. `y` is the sum, `t0` the first tensor operand, `c0` the first constant and `v0` the first
statement's value. Exported programs store that text. Constants' values are no part of it, so that
changing one needs no new build.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

FORMAT_VERSION = 1
_BY_ARITY = {
    1: "neg abs sign reciprocal logical_not floor ceil trunc round sqrt rsqrt exp expm1 log log1p "
    "erf tanh sin cos sigmoid relu relu6 silu gelu gelu_tanh hardsigmoid hardswish mish "
    "log_sigmoid detach channel_sum",
    2: "add sub mul div pow lt le gt ge eq ne logical_and logical_or logical_xor maximum minimum "
    "clamp_min clamp_max leaky_relu elu",
    3: "fma where hardtanh softplus",
}
# Each operation is a function of `kernels/common/pointwise.h`, but for `channel_sum`: the sum over
# a pixel's channels, which only a pointwise pass can take.
ARITY = {name: arity for arity, names in _BY_ARITY.items() for name in names.split()}
_VALUE = re.compile(r"y|[tcv](0|[1-9][0-9]{0,3})")


@dataclass(frozen=True)
class Expression:
    """Only names that pass the checks here are ever written into C++."""

    statements: tuple[tuple[str, ...], ...] = ()  # each an operation, and then its arguments
    results: tuple[str, ...] = ("y",)

    def __post_init__(self) -> None:
        for place, (name, *given) in enumerate((*self.statements, ("return", *self.results))):
            counts = (1, 2) if place == len(self.statements) else (ARITY.get(name),)
            if len(given) not in counts or not all(_is_value(one, place) for one in given):
                raise ValueError(f"{' '.join([name, *given])!r} is no statement of an epilogue")

    def __str__(self) -> str:
        lines = map(" ".join, (*self.statements, ("return", *self.results)))
        return ";".join([str(FORMAT_VERSION), *lines])

    def count(self, letter: str) -> int:
        """How many operands ("t") or constants ("c") must be given."""
        values = (*(one for _, *given in self.statements for one in given), *self.results)
        return max((int(one[1:]) + 1 for one in values if one[0] == letter), default=0)

    @property
    def sums_channels(self) -> bool:
        return any(name == "channel_sum" for name, *_ in self.statements)

    def then(self, other: Expression) -> Expression:
        """`other` of this one's result. Its operands and constants come after this one's."""
        starts = {"t": self.count("t"), "c": self.count("c"), "v": len(self.statements)}

        def moved(value: str) -> str:
            if value == "y":
                return self.results[0]
            return f"{value[0]}{int(value[1:]) + starts[value[0]]}"

        later = ((name, *map(moved, given)) for name, *given in other.statements)
        return Expression((*self.statements, *later), tuple(map(moved, other.results)))


def apply(name: str, *arguments: str) -> Expression:
    """The expression of a single operation."""
    return Expression(((name, *arguments),), ("v0",))


def parse(text: str) -> Expression:
    version, *lines = (tuple(line.split(" ")) for line in text.split(";"))
    if version != (str(FORMAT_VERSION),) or not lines or lines[-1][0] != "return":
        raise ValueError(
            f"{text!r} is not an epilogue in format {FORMAT_VERSION}: if a later cutlass-conv "
            "exported it, upgrade"
        )
    return Expression(tuple(lines[:-1]), lines[-1][1:])


def _is_value(name: str, place: int) -> bool:
    return bool(_VALUE.fullmatch(name)) and (name[0] != "v" or int(name[1:]) < place)
