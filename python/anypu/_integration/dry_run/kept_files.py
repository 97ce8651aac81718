"""Keeps a dry run from replacing or removing what was there before it.

A trainer overwrites more than tensors: it rewrites its configuration and its pointer to the latest step, and
removes old checkpoints. So this guards every file, in the functions through which Python changes one.
"""

import contextlib
import functools
import io
import os
import pathlib
import shutil
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from _anypu_launch.inherit import DRY_START_VARIABLE
from anypu._native import C

from .rebinding import rebind

_Function = Callable[..., Any]

_SUFFIX = ".dry-run"
_NOT_FILES = ("/dev/std", "/dev/fd/", "/proc/", "/sys/")
_MOST_COPIED_BYTES = 64 << 20
_local = threading.local()
_began = 0
# Remembered, since appending makes a file look new where the file system records no time of birth.
_kept: set[tuple[int, int]] = set()
# The program believes these gone, and may make them anew.
_spared: set[tuple[int, int]] = set()


def protect() -> None:
    global _began
    _began = int(os.environ.setdefault(DRY_START_VARIABLE, str(time.time_ns())))
    guards: dict[_Function, Callable[[_Function], _Function]] = {
        io.open: _guard_open,
        os.open: _guard_descriptor,
        os.truncate: _guard_truncation,
        os.mkdir: _guard_folder,
        **dict.fromkeys((os.rename, os.replace), _guard_move),
        **dict.fromkeys((os.remove, os.unlink, os.rmdir), _guard_removal),
        **dict.fromkeys((os.symlink, os.link), _guard_link),
        **dict.fromkeys((os.utime, os.chmod, os.chown, os.setxattr), _guard_attributes),
    }
    guarded = {original: functools.wraps(original)(guard(original)) for original, guard in guards.items()}
    for original, function in guarded.items():
        # Pickle looks for it there.
        function.__module__ = "io" if original is io.open else "os"
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in able:
                able.add(function)
        # Python 3.10's pathlib has its own references.
        if accessor := getattr(pathlib, "_normal_accessor", None):
            setattr(accessor, original.__name__, function)
    rebind(guarded)


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    _local.is_allowed = True
    try:
        yield
    finally:
        _local.is_allowed = False


def _status(path: Any, folder: int | None, follows: bool) -> os.stat_result | None:
    """None for what needs no guard."""
    if getattr(_local, "is_allowed", False):
        return None
    try:
        name = os.fsdecode(path)
        return None if name.startswith(_NOT_FILES) else os.stat(name, dir_fd=folder, follow_symlinks=follows)
    except (OSError, TypeError, ValueError):
        return None


def _is_old(path: Any, folder: int | None, follows: bool) -> bool:
    """Whether it is a file or a link from before the run."""
    found = _status(path, folder, follows)
    if found is None or not (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)):
        return False
    # A copy that this run made may have been given its original's time of modification.
    if (C.npu.birth_of_file(os.fsencode(path), folder, follows) or found.st_ctime_ns) < _began:
        _kept.add((found.st_dev, found.st_ino))
    return (found.st_dev, found.st_ino) in _kept


def _has_old_contents(path: Any, folder: int | None = None) -> bool:
    return _is_old(path, folder, follows=True) and os.stat(path, dir_fd=folder).st_size > 0


def _is_kept(path: Any, folder: int | None) -> bool:
    """Whether the name is old, or that of a folder that holds an old one."""
    found = _status(path, folder, follows=False)
    if found is None or not stat.S_ISDIR(found.st_mode):
        return _is_old(path, folder, follows=False)
    walk = os.fwalk(path, dir_fd=folder)
    return any(
        _is_old(name, inner, follows=False) for _, links, files, inner in walk for name in files + links
    )


def _spare(path: Any, folder: int | None) -> None:
    found = os.lstat(path, dir_fd=folder)
    _spared.add((found.st_dev, found.st_ino))
    _tell(os.fsdecode(path), "")


def _was_spared(path: Any, folder: int | None = None) -> bool:
    found = _status(path, folder, follows=False) if _spared else None
    return found is not None and (found.st_dev, found.st_ino) in _spared


@functools.cache
def _tell(path: str, what: str) -> None:
    print(f"anypu: a dry run keeps {path!r} as it is{what}.", file=sys.stderr)


def _beside(path: Any) -> str:
    other = os.fsdecode(path).rstrip("/") + _SUFFIX
    _tell(os.fsdecode(path), f", and writes {os.path.basename(other)!r} instead")
    return other


def _copy_beside(path: Any, folder: int | None) -> str:
    if os.stat(path, dir_fd=folder).st_size > _MOST_COPIED_BYTES:
        raise PermissionError(
            f"A dry run does not change {os.fsdecode(path)!r}, which was there before it. "
            "Open it only for reading."
        )
    other = _beside(path)
    with contextlib.suppress(FileNotFoundError):
        if os.stat(other, dir_fd=folder).st_mtime_ns >= _began:
            return other
    opener = functools.partial(os.open, mode=0o600, dir_fd=folder)
    with allowed(), open(path, "rb", opener=opener) as source, open(other, "wb", opener=opener) as copy:
        shutil.copyfileobj(source, copy)
    return other


def _place_to_write(path: Any, flags: int, folder: int | None = None) -> Any:
    if not flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC):
        return path
    if flags & os.O_CREAT and _was_spared(path, folder):
        other = _beside(path)
        if flags & os.O_EXCL:
            with contextlib.suppress(FileNotFoundError), allowed():
                os.remove(other, dir_fd=folder)
        return other
    if not _has_old_contents(path, folder) or flags & os.O_EXCL:
        return path
    if flags & os.O_APPEND and not flags & os.O_TRUNC:
        return path
    return _copy_beside(path, folder) if flags & os.O_RDWR and not flags & os.O_TRUNC else _beside(path)


def _flags_of(mode: str) -> int:
    flags = os.O_RDWR if "+" in mode else os.O_RDONLY
    for letter, flag in (("w", os.O_TRUNC), ("x", os.O_EXCL), ("a", os.O_APPEND)):
        if letter in mode:
            return (flags or os.O_WRONLY) | os.O_CREAT | flag
    return flags


def _guard_open(original: _Function) -> _Function:
    def guarded(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # An opener may take the name for something else, and ends in os.open.
        if kwargs.get("opener") is None:
            file = _place_to_write(file, _flags_of(mode))
        return original(file, mode, *args, **kwargs)

    return guarded


def _guard_descriptor(original: _Function) -> _Function:
    def guarded(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        other = _place_to_write(path, flags, dir_fd)
        return original(other, flags if other is path else flags | os.O_CREAT, mode, dir_fd=dir_fd)

    return guarded


def _guard_truncation(original: _Function) -> _Function:
    def guarded(path: Any, length: int) -> None:
        _tell(os.fsdecode(path), "") if _has_old_contents(path) else original(path, length)

    return guarded


def _guard_attributes(original: _Function) -> _Function:
    """A copy gets its original's time and mode last, and these must go where its contents went."""

    def guarded(path: Any, *args: Any, **kwargs: Any) -> None:
        folder = kwargs.get("dir_fd")
        if _has_old_contents(path, folder) and os.access(os.fsdecode(path) + _SUFFIX, os.F_OK, dir_fd=folder):
            path = _beside(path)
        original(path, *args, **kwargs)

    return guarded


def _guard_folder(original: _Function) -> _Function:
    def guarded(path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        if not _was_spared(path, dir_fd):
            original(path, mode, dir_fd=dir_fd)

    return guarded


def _guard_link(original: _Function) -> _Function:
    def guarded(src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if not _was_spared(dst, kwargs.get("dir_fd", kwargs.get("dst_dir_fd"))):
            original(src, dst, *args, **kwargs)

    return guarded


def _guard_move(original: _Function) -> _Function:
    def guarded(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        if _is_kept(src, src_dir_fd):
            return _spare(src, src_dir_fd)
        if _is_kept(dst, dst_dir_fd):
            dst = _beside(dst)
            if dst_dir_fd is None and os.path.isdir(dst) and not os.path.islink(dst):
                with allowed():
                    shutil.rmtree(dst)
        original(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)

    return guarded


def _guard_removal(original: _Function) -> _Function:
    def guarded(path: Any, *, dir_fd: int | None = None) -> None:
        _spare(path, dir_fd) if _is_kept(path, dir_fd) else original(path, dir_fd=dir_fd)

    return guarded
