"""Rewrites a functional ATen graph into fused steps. `fuse` and the compile backend share it.

Nothing in such a graph changes in place, so a value can be computed later, elsewhere or in another
memory format. Sizes may be symbolic: a rewrite is made only where it holds for all of them.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection

from torch import fx

from cutlass_conv.errors import FallbackWarning
from cutlass_conv.nn.fusion.engine import convolutions, formats, norms, simplifying
from cutlass_conv.nn.fusion.engine.emitting import Emitter
from cutlass_conv.nn.fusion.engine.graph import Graph
from cutlass_conv.nn.fusion.engine.grouping import find_groups


def rewrite(
    module: fx.GraphModule, weights: Collection[int], packs: bool, writes_slices: bool = True
) -> Graph:
    """A rewritten copy. `weights` are the places of the inputs that are parameters or buffers.

    `packs` suits weights that will be frozen: each gets the form that its kernel reads.
    """
    try:
        return _rewritten(Graph(module, weights), packs, writes_slices)
    except Exception as error:  # a fault of ours must not stop a model that works
        message = f"a graph runs unfused, since rewriting it raised {error!r}: please report it"
        warnings.warn(message, FallbackWarning, stacklevel=1)
        return Graph(module, weights)


def _rewritten(graph: Graph, packs: bool, writes_slices: bool) -> Graph:
    convolutions.unify(graph)
    if convolutions.found_in(graph):
        formats.protect(graph)
        simplifying.simplify(graph)
        convolutions.take_over_inputs(graph)
        norms.decompose(graph)
        Emitter(graph, packs, writes_slices).emit(find_groups(graph))
        formats.finish(graph)
    return graph
