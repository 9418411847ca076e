"""Versioned pickles, whose keys do not change when attributes are renamed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from cutlass_conv.compat import RENAMED_ATTRIBUTES

PICKLE_VERSION = 3
_KEY = "cutlass_conv"


class Field(NamedTuple):
    """An attribute, and the functions that turn its value into plain data and back."""

    attribute: str
    dump: Callable[[Any], Any] = lambda value: value
    load: Callable[[Any], Any] = lambda value: value


class Versioned:
    """Pickles `_pickled`, a table of stable keys, and the version under one entry of the state.

    Other attributes, such as PyTorch's and the user's, are pickled as usual.
    """

    _pickled: ClassVar[Mapping[str, Field]] = {}

    def __getstate__(self) -> dict[str, Any]:
        inherited: Any = super().__getstate__()
        state, ours = dict(inherited), {"version": PICKLE_VERSION}
        for key, field in self._pickled.items():
            if field.attribute in state:
                ours[key] = field.dump(state.pop(field.attribute))
        return state | {_KEY: ours}

    def __setstate__(self, state: dict[str, Any]) -> None:
        getattr(super(), "__setstate__", vars(self).update)(self._unpickled(state))

    def _unpickled(self, state: dict[str, Any]) -> dict[str, Any]:
        """The attributes that a pickled state of any version stands for."""
        if (ours := state.get(_KEY)) is None:  # format 1
            renamed = RENAMED_ATTRIBUTES.get(type(self).__name__, {})
            return {renamed.get(name, name): value for name, value in state.items()}
        if ours["version"] > PICKLE_VERSION:
            raise RuntimeError(
                f"this {type(self).__name__} was pickled in format {ours['version']}, and this "
                f"release reads formats up to {PICKLE_VERSION}: upgrade cutlass_conv"
            )
        loaded = {f.attribute: f.load(ours[key]) for key, f in self._pickled.items() if key in ours}
        return {name: value for name, value in state.items() if name != _KEY} | loaded
