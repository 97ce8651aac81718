"""`anypu run --dry-run`: plays the ranks of `--world`, and prints one table for all processes."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, MutableMapping

import _anypu_launch._options as _options

from .inherit import DRY_START_VARIABLE, FITS_VARIABLE

_MOST_RANKS = 2**20
_RANKS_OF_A_MACHINE = 8
_SECONDS_TO_END = 3


def read_world(size: str | None, ranks: str | None) -> tuple[int, list[int]] | None:
    """The number of ranks, and those to play."""
    if size is None:
        if ranks is not None:
            raise ValueError("--ranks picks some of the ranks of --world, so it needs that")
        return None
    if not size.strip().isdecimal() or not 1 <= int(size) <= _MOST_RANKS:
        raise ValueError(f"--world must be a whole number from 1 to {_MOST_RANKS}, not {size!r}")
    played: set[int] = set()
    for item in ("0" if ranks is None else ranks).split(","):
        ends = [end.strip() for end in item.split("-")]
        if (
            len(ends) > 2
            or not all(end.isdecimal() for end in ends)
            or not int(ends[0]) <= int(ends[-1]) < int(size)
        ):
            raise ValueError(f"--ranks must be ranks below {int(size)}, such as 0,7 or 0-3, not {ranks!r}")
        played.update(range(int(ends[0]), int(ends[-1]) + 1))
    if len(played) > _options.MAX_DEVICES:
        raise ValueError(f"--ranks can name at most {_options.MAX_DEVICES} ranks, not {len(played)}")
    return int(size), sorted(played)


def devices_for(size: int) -> int:
    return min(size, _RANKS_OF_A_MACHINE)


def world_variables(size: int, played: list[int]) -> dict[str, str]:
    # Nothing listens at this address.
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    return meeting | {"WORLD_SIZE": str(size), "_ANYPU_PLAYED": ",".join(map(str, played))}


@contextlib.contextmanager
def new_fits_folder(environment: MutableMapping[str, str]) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="anypu-fits-") as folder:
        environment[FITS_VARIABLE] = folder
        # By the clock that stamps files, which lags behind the system's.
        environment.setdefault(DRY_START_VARIABLE, str(os.stat(folder).st_ctime_ns))
        yield folder


def print_table(folder: str, status: int) -> None:
    table = (
        _options.fit_table(os.fsencode(folder), status != 0)
        or b"anypu: dry run. Nothing used the npu device.\n"
    )
    sys.stderr.buffer.write(table)
    sys.stderr.flush()


def _rank_variables(rank: int) -> dict[str, str]:
    size = int(os.environ["WORLD_SIZE"])
    local = min(size, int(os.environ["ANYPU_DEVICES"]))
    numbers = {
        "RANK": rank,
        "LOCAL_RANK": rank % local,
        "LOCAL_WORLD_SIZE": local,
        "GROUP_RANK": rank // local,
    }
    return {name: str(number) for name, number in numbers.items()}


def _play(program: list[str]) -> int:
    """Ends with the first rank that fails, since the others may be waiting for its broadcast."""
    ranks = {
        rank: subprocess.Popen(program, env=os.environ | _rank_variables(rank))
        for rank in map(int, os.environ["_ANYPU_PLAYED"].split(","))
    }
    try:
        while True:
            statuses = {rank: process.poll() for rank, process in ranks.items()}
            for rank, status in statuses.items():
                if status:
                    print(f"anypu: rank {rank} failed first, with status {status}.", file=sys.stderr)
                    return 1
            if None not in statuses.values():
                return 0
            time.sleep(0.02)
    except KeyboardInterrupt:
        # A terminal has interrupted the ranks too, and they have their figures to write.
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in ranks.values():
                process.wait(_SECONDS_TO_END)
        raise
    finally:
        for process in ranks.values():
            process.kill()
            process.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(_play(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
