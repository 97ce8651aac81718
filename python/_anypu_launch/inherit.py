"""Gives the device to a child of a run that has lost PYTHONPATH, or ignores it.

Inside a run, `anypu.pth` calls this as every interpreter starts, so it imports next to nothing.
"""

import os
import sys

OVERLAY = os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), "anypu", "overlay")
# The folder in which a rank of `--nproc` leaves the traceback that it ended with, under its process's number.
ENDINGS_VARIABLE = "_ANYPU_ENDINGS"
# The folder in which the processes of a dry run leave their figures, and when that run began, in nanoseconds.
FITS_VARIABLE = "_ANYPU_FITS"
DRY_START_VARIABLE = "_ANYPU_DRY_START"


def join_run() -> None:
    if OVERLAY not in sys.path:
        sys.path.insert(0, OVERLAY)
    # The processes that share a run's name share its report. Each command of a shell is a run of its own.
    if os.environ.get("_ANYPU_SHELL") or not os.environ.get("_ANYPU_RUN"):
        import _anypu_launch._options as _options

        os.environ["_ANYPU_RUN"] = _options.run_name()
        os.environ.pop("_ANYPU_SHELL", None)
    # Taken, because a rank's own children are no ranks.
    if folder := os.environ.pop(ENDINGS_VARIABLE, None):
        import atexit

        atexit.register(_leave_ending, os.path.join(folder, str(os.getpid())), os.getpid())


def _leave_ending(path: str, rank_process: int) -> None:
    import contextlib
    import traceback

    if os.getpid() != rank_process:
        return
    with contextlib.suppress(OSError), open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
        if hasattr(sys, "last_value"):
            traceback.print_exception(sys.last_value, file=file)
