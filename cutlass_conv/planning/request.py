"""What a call asks for, in terms of metadata alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Protocol

from cutlass_conv.expression import Expression
from cutlass_conv.planning.views import View
from cutlass_conv.problem import Activation, Axis, Pair, Pass, Problem
from cutlass_conv.values import derived, value


@value
class Epilogue:
    """function(activation(sum * scale + bias + residual), *operands).

    Operands are broadcast to the output's shape. wgrad takes none of this, and a dgrad with pixels
    that no tap reaches only a bias.
    """

    scale: View | None = None
    bias: View | None = None
    residual: View | None = None
    activation: Activation = Activation.NONE
    slope: float = 0.0
    function: Expression | None = None
    operands: tuple[View, ...] = ()
    constants: tuple[float, ...] = ()
    # The slots of `common/moments.h`, broadcast to the output's shape, so that any piece of a task
    # knows its own. `Measuring` routes put them here.
    slots: View | None = None
    # If the slots take `GradientSums`: which operands are the norm's input and its mean.
    norm_operands: tuple[int, int] | None = None

    @property
    def is_linear(self) -> bool:
        """Whether a scale and a bias are all that there is."""
        has_more = self.function or self.residual or self.slots
        return not has_more and self.activation is Activation.NONE

    @property
    def is_bias_only(self) -> bool:
        return self.is_linear and self.scale is None


@dataclass(frozen=True)
class Moments:
    """Each channel of each image gets the mean and the variance of its group of channels."""

    output: View  # 2 x N x C: the means, and then the variances. With N = 1, the whole batch's
    groups: int
    eps: float | None = None  # if given, each variance becomes 1 / sqrt(variance + eps)
    running: tuple[View, ...] = ()  # a batch norm's mean and unbiased variance, to be updated
    momentum: float = 0.0


@dataclass(frozen=True)
class GradientSums:
    """What a norm's backward pass needs of its output's gradient: see `merge_gradients.h`."""

    output: View  # shaped as in `Moments`: the slopes, and then the offsets
    groups: int
    input: View  # the norm's, shaped and typed as the gradient
    mean: View  # broadcast to that shape, as is `rstd`
    rstd: View
    gain: View | None = None
    gain_gradient: View | None = None
    bias_gradient: View | None = None


Statistics = Moments | GradientSums


@dataclass(frozen=True)
class Shortcut:
    """A pointwise convolution whose scaled sums are added where a residual would be."""

    x: View  # with the output's pixels
    w: View  # K x C
    scale: View | None


class FamilyArithmetic(Protocol):
    """Multiplying and adding in a way that only one family knows, such as with rounding."""

    @property
    def key(self) -> str:
        """What its speed depends on. Tuning records store it."""


@value
class Task:
    """One pass. It writes `y` in fprop, `x` in dgrad and `w` in wgrad, and reads the other two."""

    kind: Pass
    problem: Problem
    x: View
    w: View
    y: View
    epilogue: Epilogue = Epilogue()
    # If each group's filter is zero but for blocks along its diagonal: their C and K.
    diagonal: Pair | None = None
    more_outputs: tuple[View, ...] = ()  # for the epilogue's results after the first
    arithmetic: FamilyArithmetic | None = None
    # If `w` is the first channels of this filter, whose others are zeros.
    padded_w: View | None = None
    moments: Statistics | None = None  # of the output
    shortcut: Shortcut | None = None
    # A later task's output, for which wgrad may sum dY on the way: see `planning/bias.py`.
    bias_gradient: View | None = None
    sums_x: bool = False  # dY is `x` and not `y`, as in a transposed layer

    @property
    def name(self) -> str:
        return self.kind.value

    @property
    def flops(self) -> int:
        more = self.shortcut.w.count * self.problem.output_pixels if self.shortcut else 0
        return self.problem.flops + 2 * more

    @property
    def output(self) -> View:
        return self.y if self.kind is Pass.FPROP else self.x if self.kind is Pass.DGRAD else self.w

    @property
    def source(self) -> View:
        """The activation that the filter slides over."""
        return self.y if self.kind is Pass.DGRAD else self.x

    def with_source(self, view: View) -> Task:
        is_dgrad = self.kind is Pass.DGRAD
        return self.with_activations(*((self.x, view) if is_dgrad else (view, self.y)))

    def with_activations(self, x: View, y: View) -> Task:
        return self if x is self.x and y is self.y else replace(self, x=x, y=y)

    @property
    def outputs(self) -> tuple[View, ...]:
        return self.output, *self.more_outputs

    @derived
    def beside_output(self) -> list[View]:
        """The other views that have the output's pixels."""
        old, shortcut = self.epilogue, self.shortcut.x if self.shortcut else None
        views = old.residual, *old.operands, old.slots, *self.more_outputs, shortcut
        return list(filter(None, views))

    def map_beside_output(self, change: Callable[[View], View]) -> Task:
        """With each of those views changed, to follow a change to the output."""
        if not self.beside_output:
            return self
        old = self.epilogue
        residual, operands = old.residual and change(old.residual), tuple(map(change, old.operands))
        slots = old.slots and change(old.slots)
        return replace(
            self,
            epilogue=replace(old, residual=residual, operands=operands, slots=slots),
            more_outputs=tuple(map(change, self.more_outputs)),
            shortcut=self.shortcut and replace(self.shortcut, x=change(self.shortcut.x)),
        )

    def filter_of_width(self, channels: int) -> View:
        """`w`, or its padded form if that is as wide as a kernel wants."""
        return self.padded_w if self.padded_w and self.padded_w.shape[-1] == channels else self.w

    def groups(self, start: int, count: int) -> Task:
        """The same pass over some of the groups."""
        if count == self.problem.groups:
            return self
        c, k = self.problem.c_per_group, self.problem.k_per_group
        width = c if self.kind is Pass.DGRAD or self.sums_x else k

        def written(view: View) -> View:
            return view.narrow(-1, start * width, count * width)

        scale, bias = (view and written(view) for view in (self.epilogue.scale, self.epilogue.bias))
        return replace(
            self,
            problem=replace(self.problem, c=count * c, k=count * k, groups=count),
            x=self.x.narrow(-1, start * c, count * c),
            w=self.w.narrow(0, start * k, count * k),
            y=self.y.narrow(-1, start * k, count * k),
            epilogue=replace(self.epilogue, scale=scale, bias=bias),
            bias_gradient=self.bias_gradient and written(self.bias_gradient),
        ).map_beside_output(written)


@dataclass(frozen=True)
class _Transfer:
    source: View
    output: View
    arithmetic: FamilyArithmetic | None = None

    @property
    def outputs(self) -> tuple[View, ...]:
        return (self.output,)


class BiasGradient(_Transfer):
    """`output` is the sum of `source` over its pixels."""

    name = "bias"


class LayoutCopy(_Transfer):
    """`output` is a copy of `source`, with zeros where it is larger."""

    name = "copy"


@dataclass(frozen=True)
class Measurement:
    """The statistics of a tensor, in a pass of their own."""

    source: View
    moments: Statistics
    arithmetic: FamilyArithmetic | None = None

    name = "moments"

    @property
    def output(self) -> View:
        return self.moments.output

    @property
    def outputs(self) -> tuple[View, ...]:
        return (self.output,)


class Sampling(Enum):
    """Which pixels of its source a pointwise pass reads for each output."""

    SAME = "same"
    MAXIMUM = "maximum"  # of a window, whose padding never wins
    NEAREST = "nearest"  # each pixel is repeated `stride` times
    ARGMAX = "argmax"  # the maximum, and as a second output the number of the tap that won
    UNPOOL = "unpool"  # the gradient of that: the sum over the windows that the pixel won


@dataclass(frozen=True)
class Pointwise:
    """function(sampled source, *operands), with operands broadcast to the outputs' shape."""

    source: View
    outputs: tuple[View, ...]
    function: Expression
    operands: tuple[View, ...] = ()
    constants: tuple[float, ...] = ()
    sampling: Sampling = Sampling.SAME
    axes: tuple[Axis, ...] = ()  # of the sampling
    winners: View | None = None  # for unpooling, shaped and typed as the source
    arithmetic: FamilyArithmetic | None = None

    name = "pointwise"

    @property
    def output(self) -> View:
        return self.outputs[0]


AnyTask = Task | BiasGradient | LayoutCopy | Measurement | Pointwise


@dataclass(frozen=True)
class Options:
    """Overrides of the planner's own judgement, for pins, tuning and checks."""

    # Names of kernels to use wherever one of them can do the work.
    pinned: frozenset[str] = frozenset()
    # Pairs of a task's key and a route's name, as in tuning records, which they overrule.
    routes: frozenset[tuple[str, str]] = frozenset()
    # CUTLASS indexes in 32 bits, so a launch's tensors stay below this many bytes.
    max_bytes: int = 2**31
    # Plan as if the device had so many SMs. With few, a persistent block takes many tiles.
    sm_count: int | None = None
    # Run named activations on the general epilogue, as a bundle with no compiler may have to.
    general_epilogue: bool = False


@value
class Request:
    """The tasks of one call, which share their copies. Views name slots below `slots`."""

    tasks: tuple[AnyTask, ...]
    slots: int
    options: Options = Options()
    # The outputs are the caller's own tensors, so the gaps between their elements are not ours.
    is_in_place: bool = False
