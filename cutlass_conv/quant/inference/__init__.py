"""Inference in int8 and fp8 on tensor cores."""

from cutlass_conv.quant.inference.calibration import calibrate, calibration_report
from cutlass_conv.quant.inference.layers import NarrowConv2d

__all__ = ["NarrowConv2d", "calibrate", "calibration_report"]
