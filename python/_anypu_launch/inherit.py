"""Gives the device to a child of a run that has lost PYTHONPATH, or ignores it.

Inside a run, `anypu.pth` calls this as every interpreter starts, so it imports next to nothing.
"""

import os
import sys

OVERLAY = os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), "anypu", "overlay")


def join_run() -> None:
    if OVERLAY not in sys.path:
        sys.path.insert(0, OVERLAY)
    # The processes that share a run's name share its report. Each command of a shell is a run of its own.
    if os.environ.get("_ANYPU_SHELL") or not os.environ.get("_ANYPU_RUN"):
        import _anypu_launch._options as _options

        os.environ["_ANYPU_RUN"] = _options.run_name()
        os.environ.pop("_ANYPU_SHELL", None)
