"""Keeps a failure of queued work from being lost where no program can see it."""

import contextlib
from collections.abc import Iterator

from .._native import C


@contextlib.contextmanager
def failing_the_process() -> Iterator[None]:
    """For anypu's own threads and exit handlers, whose exceptions Python only prints."""
    try:
        yield
    except C.npu.DeviceFailure:
        C.npu.fail_at_exit()
        raise
