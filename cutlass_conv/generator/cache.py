"""The disk cache: one folder per entry, made whole under a lock and never changed."""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_choosing_private = threading.Lock()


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
            _remove(leftover)
        draft.mkdir(mode=0o700)
        try:
            make(draft)
            manifest = {"version": FORMAT_VERSION, "sha256": _checksums(draft)}
            (draft / _MANIFEST).write_text(json.dumps(manifest, indent=1))
            # Entries hold code that is loaded, so only their maker may write them. The root's mode
            # says who may read them: an image may be built by one user and run by another.
            for path in (*draft.iterdir(), draft):
                path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def entries() -> list[Path]:
    return sorted(path.parent for path in cache_folder().glob(f"[!.]*/{_MANIFEST}"))


def _remove(path: Path) -> None:
    if path.is_symlink() or path.is_file():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def _checksums(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.iterdir()) if path.is_file() and path.name != _MANIFEST)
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
        with _choosing_private:
            return _private_folder(root, error.strerror)
    return root


@cache
def _private_folder(root: Path, reason: str | None) -> Path:
    folder, owner = Path(tempfile.mkdtemp(prefix="cutlass_conv-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not a forked worker, whose parent still needs it
            shutil.rmtree(folder, ignore_errors=True)

    warnings.warn(
        f"cannot write the kernel cache {root} ({reason}), so kernels are built in {folder} and "
        "lost at exit. Set CUTLASS_CONV_CACHE to a folder that you can write.",
        stacklevel=2,
    )
    return folder
