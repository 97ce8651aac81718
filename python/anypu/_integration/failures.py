"""Keeps a failure of queued work from being lost where no program can see it."""

import contextlib
import multiprocessing.util
import os
import sys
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


def _finish_worker() -> None:
    if multiprocessing.parent_process() is None or not C.npu.started():
        return
    error = sys.exc_info()[1]
    if error is None or (isinstance(error, SystemExit) and not error.code):
        C.npu.prepare_exit(True)
        if C.npu.ended_with_unseen_failure():
            sys.stdout.flush()
            os._exit(1)


def watch_workers(_: object = None) -> None:
    """multiprocessing ends a forked worker without exit handlers. It needs calling again after a fork."""
    multiprocessing.util.Finalize(None, _finish_worker, exitpriority=-100)
