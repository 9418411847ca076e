"""What a pickle of the first release's fused module loads as. It runs the graphs that it holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cutlass_conv.nn.fusion.model import FusedModule
from cutlass_conv.nn.fusion.program import Program, Shortcut
from cutlass_conv.nn.fusion.replay import CudaGraphCache, signature_of
from cutlass_conv.nn.fusion.report import FusionReport
from cutlass_conv.pickling import Field, Versioned

_FORMAT_VERSION = 1


class RecordedModule(Versioned, FusedModule):
    """`layers` holds the fused convolutions, and `model` what is still needed of the original."""

    layers: nn.Module
    model: nn.Module
    _whole: tuple[tuple, Program] | None  # if the graph is all that is left
    _graph_cache: CudaGraphCache | None
    state_dict = nn.Module.state_dict
    _pickled: ClassVar = {
        "report": Field("report"),
        "program": Field("_whole"),
        # A graph holds addresses, which a copy of the module does not share.
        "cuda_graph": Field(
            "_graph_cache", bool, lambda is_on: CudaGraphCache() if is_on else None
        ),
    }

    @property
    def report(self) -> FusionReport:
        return vars(self)["report"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            if self._graph_cache is not None:
                return self._graph_cache(self._run, args, kwargs)
            return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self._whole is None:
            if "_is_replica" in vars(self):
                self._adopt_shortcuts()
            return self.model(*args, **kwargs)
        signature, tensors = signature_of(args, kwargs)
        expected, program = self._whole
        if signature != expected:
            got = [list(a.shape) if isinstance(a, Tensor) else type(a).__name__ for a in args]
            raise TypeError(
                f"this module was fused for positional tensors of {list(expected[1:])} dimensions, "
                f"but got {got}" + (f" and the keywords {list(kwargs)}" if kwargs else "")
            )
        return program(self, tensors)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> RecordedModule:
        self._drop_graphs()
        return nn.Module._apply(self, fn, recurse)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *rest: Any) -> None:
        version = state_dict.get(prefix + "format_version")
        if version is not None and int(version) != _FORMAT_VERSION:
            raise RuntimeError(
                f"this state_dict is in fused format {int(version)}, and only {_FORMAT_VERSION} "
                "can be read: fuse the original model again"
            )
        self._drop_graphs()
        nn.Module._load_from_state_dict(self, state_dict, prefix, *rest)

    def _replicate_for_data_parallel(self) -> RecordedModule:
        """Replicas use no CUDA graph, since their weights are reallocated for each call."""
        replica = nn.Module._replicate_for_data_parallel(self)
        replica._graph_cache = None
        return replica

    def _adopt_shortcuts(self) -> None:
        """Rebind a replica's shortcuts, which still refer to the original's weights on its GPU."""
        for module in self.model.modules():
            if isinstance(old := vars(module).get("forward"), Shortcut):
                vars(module)["forward"] = Shortcut(self, module, old.programs, old.settings)

    def _drop_graphs(self) -> None:
        self._graph_cache = self._graph_cache and CudaGraphCache()
