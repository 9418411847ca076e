"""Tuning records: what won each task on one model of GPU, kept as JSON beside the kernel cache."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cutlass_conv.devices.base import DeviceInfo
from cutlass_conv.generator.cache import cache_folder, locked
from cutlass_conv.planning.request import AnyTask, Moments, Request, Task
from cutlass_conv.planning.views import ALIGNMENT, View

FORMAT, FORMAT_VERSION = "cutlass_conv tuning", 1
CUDNN = "cudnn"
_TASK_WORDS = {"bias": "BiasGradient", "copy": "Packing"}


@dataclass(frozen=True, eq=False)
class Records:
    """Route names by `task_key`, and `CUDNN` by `call_key`. A name that no route has is ignored."""

    winners: Mapping[str, str] = field(default_factory=dict)


_loaded: dict[DeviceInfo, Records] = {}


def task_key(task: AnyTask) -> str:
    """All that a task's speed depends on. It is stored, so its form belongs to the format."""
    if not isinstance(task, Task):
        return f"{_TASK_WORDS.get(task.name, task.name)} {_view_key(task.source)}"
    problem, epilogue = task.problem, task.epilogue
    words = [task.kind.value, problem.dtype.value, f"g{problem.groups}"]
    words += (f"{a.size},{a.out},{a.taps},{a.stride},{a.pad},{a.dilation}" for a in problem.axes)
    words += map(_view_key, (task.x, task.w, task.y, epilogue.residual))
    words.append(epilogue.activation.value)
    if epilogue.function:
        words += f"[{epilogue.function}]", *map(_view_key, epilogue.operands)
    if task.moments:
        words.append("moments" if isinstance(task.moments, Moments) else "gradient sums")
    if task.shortcut:
        words += "shortcut", _view_key(task.shortcut.x)
    return " ".join([*words, task.arithmetic.key] if task.arithmetic else words)


def call_key(request: Request) -> str:
    """cuDNN takes a whole call or none of it, since the passes of a call share their copies."""
    return "call: " + " + ".join(map(task_key, request.tasks))


def load(info: DeviceInfo) -> Records:
    """Read once for each process. A file that cannot be used draws a warning, and no more."""
    if info not in _loaded:
        try:
            _loaded[info] = Records(_read(info))
        except (OSError, ValueError) as error:
            _loaded[info] = Records()
            message = f"ignoring the tuning records in {path_of(info)}: {error}. Run tune again."
            warnings.warn(message, stacklevel=2)
    return _loaded[info]


def save(info: DeviceInfo, winners: Mapping[str, str | None]) -> Path | None:
    """Add to the records, or remove with None. They hold in this process even if not written."""
    path = path_of(info)
    _loaded[info] = _updated(load(info).winners, winners)
    try:
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked(path):
            try:
                stored = _read(info)  # again, since another process may have written meanwhile
            except ValueError:
                path.replace(path.with_suffix(".unusable"))
                stored = {}
            _loaded[info] = _updated({**_loaded[info].winners, **stored}, winners)
            _write(path, _header(info) | {"winners": _loaded[info].winners})
    except OSError as error:
        message = f"cannot write {path} ({error}), so this tuning lasts only until exit."
        warnings.warn(message, stacklevel=2)
        return None
    return path


def path_of(info: DeviceInfo) -> Path:
    model = re.sub(r"[^A-Za-z0-9]+", "_", info.name).strip("_")
    return cache_folder() / f"tuning-v{FORMAT_VERSION}-{model}-{info.sm_count}sm.json"


def _updated(old: Mapping[str, str], new: Mapping[str, str | None]) -> Records:
    return Records({key: name for key, name in {**old, **new}.items() if name is not None})


def _header(info: DeviceInfo) -> dict[str, object]:
    gpu = {"gpu": info.name, "arch": info.arch.name, "sm_count": info.sm_count}
    return {"format": FORMAT, "version": FORMAT_VERSION, **gpu}


def _read(info: DeviceInfo) -> dict[str, str]:
    try:
        content = json.loads(path_of(info).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    winners = content.get("winners") if isinstance(content, dict) else None
    if not isinstance(winners, dict) or not all(isinstance(v, str) for v in winners.values()):
        raise ValueError("it holds no table of winners")
    for name, expected in _header(info).items():
        if content.get(name) != expected:
            raise ValueError(f"its {name} is {content.get(name)!r}, not {expected!r}")
    return winners


def _write(path: Path, content: object) -> None:
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_text(json.dumps(content, indent=1))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _view_key(view: View | None) -> str:
    if view is None:
        return "-"
    shape, strides = ("x".join(map(str, values)) for values in (view.shape, view.strides))
    return f"{shape}/{strides}+{(view.skew + view.offset) % ALIGNMENT}"
