"""The passes between convolutions: pointwise expressions, pooling, and the moments of norms.

A fused model decides which are needed, so the catalogue lists none of them.
"""

from cutlass_conv.kernels.common.family import Family
from cutlass_conv.kernels.pointwise import routes

FAMILY = Family(lambda *_: (), routes.routes, substitutes=routes.substitutes)
