"""Finding the mutable containers behind an object, and putting back what changes in them.

Containers are read and written through their built-in base classes, since a subclass may forbid or
redefine any method, as diffusers' frozen `config` does.
"""

from __future__ import annotations

import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor

_CONTAINERS: tuple[Any, ...] = (OrderedDict, dict, list, deque, set)
# Their objects belong to the process and not to a model: loggers, queues, streams and the like.
_FOREIGN = {*sys.stdlib_module_names, "torch", "numpy"} - {"__main__"}


def containers(root: object, objects: int) -> Iterator[Any]:
    """The mutable containers in `root`, looking into attributes up to `objects` objects deep."""
    seen: set[int] = set()
    queue = deque([(root, objects)])
    while queue:
        value, left = queue.popleft()
        if isinstance(value, (Tensor, str, int, float)) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, tuple):
            queue += ((part, left) for part in tuple.__iter__(value))
        elif isinstance(value, _CONTAINERS):
            yield value
            queue += ((part, left) for _, part in _entries(value))
        if left and _is_plain_object(value):
            queue.append((vars(value), left - 1))


def snapshot(container: Any) -> Callable[[], None]:
    """A function that restores `container` in place, since hook handles refer to it."""
    base, before = _base(container), _entries(container)

    def restore() -> None:
        now = _entries(container)
        if len(now) == len(before) and all(
            old[1] is new[1] and (old[0] is new[0] or old[0] == new[0])
            for old, new in zip(before, now, strict=True)
        ):
            return
        base.clear(container)
        for key, value in before:
            if isinstance(container, dict):
                base.__setitem__(container, key, value)
            else:
                (set.add if base is set else base.append)(container, value)

    return restore


def replace_tensors(container: Any, change: Callable[[Tensor], Tensor]) -> None:
    for key, value in _entries(container) if not isinstance(container, set) else ():
        if (other := _replaced(value, change)) is not value:
            _base(container).__setitem__(container, key, other)


def _replaced(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if not isinstance(value, tuple):
        return change(value) if isinstance(value, Tensor) else value
    parts = [_replaced(part, change) for part in tuple.__iter__(value)]
    if all(map(operator.is_, parts, tuple.__iter__(value))):
        return value
    is_struct = hasattr(value, "n_fields")  # as `torch.max` returns
    return type(value)(parts) if is_struct else tuple.__new__(type(value), parts)


def _base(container: object) -> Any:
    return next(base for base in _CONTAINERS if isinstance(container, base))


def _entries(container: Any) -> list[tuple[Any, Any]]:
    base = _base(container)
    is_dict = isinstance(container, dict)
    return list(base.items(container) if is_dict else enumerate(base.__iter__(container)))


def _is_plain_object(value: object) -> bool:
    """Whether to look inside `value`. Modules are handled apart, and hooks keep their records."""
    kind = type(value)
    is_foreign = kind.__module__.partition(".")[0] in _FOREIGN and kind is not SimpleNamespace
    return not (is_foreign or callable(value)) and kind.__dictoffset__ != 0
