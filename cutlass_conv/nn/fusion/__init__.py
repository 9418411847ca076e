"""Fusing the work between a model's convolutions into them.

Dynamo captures the model's Python code (`capturing`), `engine` rewrites each ATen graph into the
calls of `steps`, and `freezing` works out once what follows from the weights alone. `compiling` and
`training` are the `torch.compile` backend. `recorded`, `program`, `layer` and `runtime` run the
pickles of the first release.
"""

from cutlass_conv.nn.fusion.auditing import Audit, audit
from cutlass_conv.nn.fusion.compiling import backend, register
from cutlass_conv.nn.fusion.fusing import fuse
from cutlass_conv.nn.fusion.model import FusedModule
from cutlass_conv.nn.fusion.report import FusionReport
from cutlass_conv.nn.fusion.watching import backend_report

__all__ = ["Audit", "FusedModule", "FusionReport", "audit", "backend", "backend_report", "fuse"]

register()
