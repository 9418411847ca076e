"""Fusing batch norm, adds and activations into a model's convolutions.

`tracing` and `recording` turn a model into graphs. `chains`, `effects` and `layouts` say what may
be fused in one, and `rewriting` and `freezing` do it.
"""

from cutlass_conv.nn.fusion.auditing import Audit, audit
from cutlass_conv.nn.fusion.compiling import backend, register
from cutlass_conv.nn.fusion.model import FusedModule, fuse
from cutlass_conv.nn.fusion.report import FusionReport

__all__ = ["Audit", "FusedModule", "FusionReport", "audit", "backend", "fuse"]

register()
