"""The call that a tool looks at: a model, its method and its inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from cutlass_conv.nn.conversion import unwrapped
from cutlass_conv.nn.weights import is_offloaded

Keywords = Mapping[str, Any] | None


@dataclass(frozen=True)
class ModelCall:
    model: nn.Module
    args: tuple
    kwargs: dict[str, Any]
    method: str

    @classmethod
    def checked(
        cls, tool: str, model: nn.Module, args: tuple, kwargs: Keywords, method: str | None
    ) -> ModelCall:
        """Validate a call. A data-parallel wrapper is removed, as it would wait for gradients."""
        model = unwrapped(model, tool)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if hasattr(tensor, "device_mesh"):
                raise ValueError(f"{name} is sharded: call {tool} before sharding the model")
        if not isinstance(kwargs, (Mapping, type(None))):
            raise TypeError(f"kwargs must map names to inputs, got {type(kwargs).__name__}")
        method = "forward" if method is None else method
        if not isinstance(method, str):
            raise TypeError(f"method must be a name such as 'decode', got {type(method).__name__}")
        if not callable(getattr(model, method, None)):
            raise ValueError(f"{type(model).__name__} has no method called {method!r}")
        return cls(model, args, dict(kwargs or {}), method)

    @property
    def tensors(self) -> list[Tensor]:
        """The inputs, then the parameters, less the placeholders of offloaded ones."""
        parameters = list(self.model.parameters())
        if is_offloaded(self.model):
            parameters = [parameter for parameter in parameters if not parameter.is_meta]
        return [*tensors_in((self.args, self.kwargs)), *parameters]

    def run(self) -> Any:
        function = self.model if self.method == "forward" else getattr(self.model, self.method)
        return function(*self.args, **self.kwargs)


def has_group_offloading(module: nn.Module) -> bool:
    """Whether diffusers' group offloading is on. It moves the real parameters, not stand-ins."""
    return "group_offloading" in getattr(vars(module).get("_diffusers_hook"), "hooks", ())


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for _, part in parts_of(value):
        yield from tensors_in(part)


def parts_of(value: object) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, (tuple, list, Mapping)):
        return value.items() if isinstance(value, Mapping) else enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return vars(value).items() if isinstance(value, SimpleNamespace) else ()
