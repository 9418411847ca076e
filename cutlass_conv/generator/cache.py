"""The disk cache: one folder per entry, made whole under a lock and never changed."""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"


def cache_folder() -> Path:
    """Where the cache should be. Nothing is created."""
    chosen = os.environ.get("CUTLASS_CONV_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("cutlass_conv")


def entry(name: str, key: Iterable[str], make: Callable[[Path], object]) -> Path:
    """The folder for `name` and `key`. If it is missing or damaged, `make(folder)` fills it.

    Many threads and processes may ask at once: one makes it, and the rest wait.
    """
    digest = hashlib.sha256("\0".join([str(FORMAT_VERSION), *key]).encode()).hexdigest()
    label = f"{name}-{digest[:16]}"
    if _is_whole(found := cache_folder() / label):
        return found
    root = _writable(cache_folder())
    folder, draft = root / label, root / f".{label}.draft"
    with FileLock(root / f".{label}.lock"):
        if _is_whole(folder):
            return folder
        for leftover in (folder, draft):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir(mode=0o700)
        try:
            make(draft)
            manifest = {"version": FORMAT_VERSION, "sha256": _checksums(draft)}
            (draft / _MANIFEST).write_text(json.dumps(manifest, indent=1))
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def entries() -> list[Path]:
    return sorted(path.parent for path in cache_folder().glob(f"[!.]*/{_MANIFEST}"))


def _checksums(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.iterdir()) if path.name != _MANIFEST)
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def _is_whole(folder: Path) -> bool:
    try:
        expected = json.loads((folder / _MANIFEST).read_bytes())["sha256"]
        return bool(expected.items() <= _checksums(folder).items())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False


def _writable(root: Path) -> Path:
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        return _stand_in(root, error.strerror)
    return root


@cache
def _stand_in(root: Path, reason: str | None) -> Path:
    folder, owner = Path(tempfile.mkdtemp(prefix="cutlass_conv-")), os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(folder, ignore_errors=True))
    warnings.warn(
        f"cannot write the kernel cache {root} ({reason}), so kernels are built in {folder} and "
        "lost at exit. Set CUTLASS_CONV_CACHE to a folder that you can write.",
        stacklevel=2,
    )
    return folder
