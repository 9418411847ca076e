"""Persistent TMA and `wgmma` kernels for sm_90."""

from dataclasses import replace

from cutlass_conv.kernels.common.cases import DENSE_CASES, NCHW, Case
from cutlass_conv.kernels.common.family import Family
from cutlass_conv.kernels.hopper import routes, spec
from cutlass_conv.kernels.mma.spec import substitutes

_POINTWISE = Case((3, 72, 8, 13), (136, 72, 1, 1), layouts=NCHW)
_CASES = (
    *DENSE_CASES,
    _POINTWISE,
    replace(_POINTWISE, input=(24, 72, 28, 30), is_large=True),
    # Every width that a tile can be cut down to.
    *(Case((1, n, 5, 7), (n, n, 1, 2)) for n in (24, 96, 128, 192)),
    # Every size of a cluster that splits a sum.
    *(Case((1, 72, 3, 12), (72, 72, 1, taps)) for taps in (5, 6, 7, 8)),
    *(Case((1, 24, 4 * splits, 31), (24, 24, 1, 1)) for splits in range(3, 9)),  # wgrad's
)
FAMILY = Family(spec.hopper_kernels, routes.routes, _CASES, spec.custom_specs, substitutes)
