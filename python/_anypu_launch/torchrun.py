"""Runs torchrun for `--nproc`, and ends a failed job with the traceback of the rank that failed first."""

import contextlib
import logging
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from .inherit import ENDINGS_VARIABLE
from .rank_lines import whole_lines


def _first_to_fail(failures: dict[int, Any], endings: Path) -> int:
    """Its peers fail soon after it, and torchrun's own times are only those of its polling."""

    def order(rank: int) -> tuple[bool, int]:
        ending = endings / str(failures[rank].pid)
        # A rank that left no ending was killed, and unless torchrun did that, it is the cause.
        return failures[rank].exitcode == -signal.SIGTERM, ending.stat().st_mtime_ns if ending.exists() else 0

    return min(sorted(failures), key=order)


def _describe_signal(number: int) -> str:
    return f"signal {number} ({signal.strsignal(number)})"


def _explain(failures: dict[int, Any], endings: Path) -> str:
    rank = _first_to_fail(failures, endings)
    status, ending = failures[rank].exitcode, endings / str(failures[rank].pid)
    if status < 0:
        return f"anypu: rank {rank} was ended by {_describe_signal(-status)}."
    traceback = ending.read_text("utf-8", "replace").rstrip() if ending.exists() else ""
    return f"anypu: rank {rank} failed first, with status {status}" + (
        f":\n{traceback}" if traceback else "."
    )


def main(arguments: list[str]) -> int:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # These tell of stopping the other ranks, which only buries the cause.
    for part in ("multiprocessing.api", "agent.server.api"):
        logging.getLogger(f"torch.distributed.elastic.{part}").addFilter(
            lambda record: (
                not str(record.msg).startswith(("Sending process", "failed (exitcode", "Received %s"))
            )
        )
    with tempfile.TemporaryDirectory(prefix="anypu-ranks-") as folder:
        os.environ[ENDINGS_VARIABLE] = folder
        # torchrun would leave a folder of its own behind.
        logs = [] if "PET_LOG_DIR" in os.environ else [f"--log-dir={folder}"]
        try:
            options = run.parse_args([*logs, *arguments])
            with contextlib.nullcontext() if options.tee == "0" else whole_lines():
                run.run(options)
        except ChildFailedError as error:
            print(_explain(error.failures, Path(folder)), file=sys.stderr)
        except SignalException as error:
            print(f"anypu: the ranks were stopped, after {_describe_signal(error.sigval)}.", file=sys.stderr)
        else:
            return 0
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
