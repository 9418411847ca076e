"""Running a model on sample batches, to see how large each layer's input and output get."""

from __future__ import annotations

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from cutlass_conv.quant.inference.magnitudes import Magnitudes


@contextmanager
def watching_inputs(
    layers: Mapping[str, nn.Module], observe: Callable[[str, Tensor], None]
) -> Iterator[None]:
    """Meanwhile, call `observe` with a layer's name and each input that is not empty."""

    def hook(name: str, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        input = next(chain(args, kwargs.values()), None)
        if isinstance(input, Tensor) and input.numel():
            observe(name, input)

    with ExitStack() as stack:
        for name, layer in layers.items():
            own = partial(hook, name)
            stack.enter_context(layer.register_forward_pre_hook(own, with_kwargs=True))
        yield


def input_magnitudes(
    model: nn.Module, layers: Mapping[str, nn.Module], batches: Iterable[Any], histograms: bool
) -> dict[str, Magnitudes]:
    """What each of `layers` was given, for those that were given anything."""
    seen: dict[str, Magnitudes] = defaultdict(partial(Magnitudes, histograms))
    count, last_batch = 0, dict[str, int]()

    def observe(name: str, input: Tensor) -> None:
        low, high = map(float, input.aminmax())
        if not (math.isfinite(low) and math.isfinite(high)):
            raise ValueError(
                f"the input of layer {name!r} holds NaN or infinity in batch {count}, so it "
                "has no scale: check the data, and that the model does not overflow its dtype"
            )
        seen[name].add(input, low, high)
        seen[name].is_reused |= last_batch.get(name) == count
        last_batch[name] = count

    # Compiled code would not see the new hooks.
    with (
        watching_inputs(layers, observe),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
    ):
        for batch in [batches] if isinstance(batches, (Tensor, Mapping)) else batches:
            args, kwargs = _placed(model, _arguments(model, batch))
            model(*args, **kwargs)
            count += 1
    if not count:
        raise ValueError("calibrate needs at least one batch of sample inputs, and got none")
    return dict(seen)


@contextmanager
def output_reaches(layers: Mapping[str, nn.Module]) -> Iterator[dict[str, Tensor]]:
    """For each layer that runs meanwhile, how far each channel's results get from its bias."""
    reaches: dict[str, Tensor] = {}

    def observe(name: str, layer: Any, _: tuple, output: Any) -> None:
        axis = -1 - len(layer.kernel_size)
        is_plain = isinstance(output, Tensor) and output.dim() >= -axis
        if is_plain and output.shape[axis] == layer.out_channels and output.numel():
            ends = torch.stack(output.movedim(axis, 0).flatten(1).aminmax(dim=1)).float()
            bias = 0 if layer.bias is None else layer.bias.float()
            # Beside a large bias, a result's rounding would pass for the sum of a tiny filter.
            reach = ((ends - bias).abs() - torch.finfo(output.dtype).eps * abs(bias)).amax(0)
            reaches[name] = reach.maximum(reaches.get(name, reach))

    with ExitStack() as stack:
        for name, layer in layers.items():  # before any hook of the user's, which may change it
            stack.enter_context(layer.register_forward_hook(partial(observe, name), prepend=True))
        yield reaches


def _arguments(model: nn.Module, batch: Any) -> tuple[tuple, dict[str, Any]]:
    """The model's arguments from a batch. Items past the required ones are labels, and dropped."""
    if isinstance(batch, Tensor):
        return (batch,), {}
    if isinstance(batch, Mapping):
        return (), dict(batch)
    if not isinstance(batch, (tuple, list)) or not batch:
        raise TypeError(
            "expected each batch to be a tensor, a tuple or list that starts with the model's "
            f"inputs, or a mapping of keyword arguments, but got {type(batch).__name__}"
        )
    required = sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in inspect.signature(model.forward).parameters.values()
    )
    return tuple(batch[: max(1, required)]), {}


def _placed(model: nn.Module, arguments: Any) -> Any:
    """`arguments` on the model's device and in its float dtype, if it has just one of each."""
    devices = {t.device for t in chain(model.parameters(), model.buffers())}
    dtypes = {t.dtype for t in model.parameters() if t.is_floating_point()}
    device = devices.pop() if len(devices) == 1 else None
    dtype = dtypes.pop() if len(dtypes) == 1 else None

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)

    return tree_map_only(Tensor, place, arguments)
