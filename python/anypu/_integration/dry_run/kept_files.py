"""Keeps a dry run from replacing or removing what was there before it.

A trainer overwrites more than tensors: it rewrites its configuration and its pointer to the latest step, and
removes old checkpoints. So this guards every file, in the functions through which Python changes one.
"""

import builtins
import contextlib
import functools
import io
import os
import shutil
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from _anypu_launch.inherit import DRY_START_VARIABLE

_SUFFIX = ".dry-run"
_local = threading.local()
_began = 0
# Remembered, since appending to a file or changing its mode makes it look new.
_kept: set[tuple[int, int]] = set()


def protect() -> None:
    global _began
    _began = int(os.environ.setdefault(DRY_START_VARIABLE, str(time.time_ns())))
    builtins.open = io.open = _guard_open(io.open)
    _replace("open", _guard_descriptor)
    for name in ("rename", "replace"):
        _replace(name, _guard_move)
    for name in ("remove", "unlink", "rmdir", "truncate"):
        _replace(name, _guard_removal)


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    _local.is_allowed = True
    try:
        yield
    finally:
        _local.is_allowed = False


def _replace(name: str, guard: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    original = getattr(os, name)
    guarded = functools.wraps(original)(guard(original))
    setattr(os, name, guarded)
    if original in os.supports_dir_fd:
        os.supports_dir_fd.add(guarded)


def _is_kept(path: Any, folder: int | None = None) -> bool:
    """Whether it is a file with contents from before the run, or a folder that holds one."""
    if isinstance(path, int) or getattr(_local, "is_allowed", False):
        return False
    try:
        found = os.stat(path, dir_fd=folder)
    except (OSError, ValueError):
        return False
    if stat.S_ISDIR(found.st_mode):
        return any(
            _is_kept(name, inner) for _, _, names, inner in os.fwalk(path, dir_fd=folder) for name in names
        )
    # A copy that this run made may have been given its original's time of modification.
    if stat.S_ISREG(found.st_mode) and found.st_size > 0 and found.st_ctime_ns < _began:
        _kept.add((found.st_dev, found.st_ino))
    return (found.st_dev, found.st_ino) in _kept


@functools.cache
def _tell(path: str, what: str) -> None:
    print(f"anypu: a dry run keeps {path!r} as it is{what}.", file=sys.stderr)


def _beside(path: Any, folder: int | None = None) -> Any:
    if not _is_kept(path, folder):
        return path
    other = os.fsdecode(path).rstrip("/") + _SUFFIX
    _tell(os.fsdecode(path), f", and writes {os.path.basename(other)!r} instead")
    return other


def _guard_open(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def guarded(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "w" in mode:
            file = _beside(file)
        elif ("a" in mode or "+" in mode) and _is_kept(file) and "a" not in mode:
            raise PermissionError(
                f"A dry run does not change {os.fsdecode(file)!r}, which was there before it"
            )
        return original(file, mode, *args, **kwargs)

    return guarded


def _guard_descriptor(original: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        other = _beside(path, dir_fd) if flags & os.O_TRUNC else path
        return original(other, flags if other is path else flags | os.O_CREAT, mode, dir_fd=dir_fd)

    return guarded


def _guard_move(original: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        if _is_kept(src, src_dir_fd):
            return _tell(os.fsdecode(src), "")
        other = _beside(dst, dst_dir_fd)
        if other is not dst and os.path.isdir(other):
            with allowed():
                shutil.rmtree(other)
        original(src, other, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)

    return guarded


def _guard_removal(original: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(path: Any, *args: Any, **kwargs: Any) -> None:
        if _is_kept(path, kwargs.get("dir_fd")):
            return _tell(os.fsdecode(path), "")
        original(path, *args, **kwargs)

    return guarded
