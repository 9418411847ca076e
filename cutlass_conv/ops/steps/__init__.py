"""The operators that a fused graph runs. Each writes into tensors that its caller has made, which
may be slices of larger ones and never overlap what it reads. None has a derivative."""

from cutlass_conv.ops.steps.convolution import CONVOLUTION_STEP
from cutlass_conv.ops.steps.passes import MOMENTS_STEP, POINTWISE_STEP
from cutlass_conv.ops.steps.step import MOST_OPERANDS, Step

__all__ = ["CONVOLUTION_STEP", "MOMENTS_STEP", "MOST_OPERANDS", "POINTWISE_STEP", "Step"]
