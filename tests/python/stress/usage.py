import os
from pathlib import Path
from typing import NamedTuple

# `make stress` runs every test here this many times longer.
SCALE = int(os.environ.get("STRESS_SCALE", "1"))


class Usage(NamedTuple):
    mebibytes: float
    threads: int
    descriptors: int
    mappings: int


def usage():
    own = Path("/proc/self")
    pages = int((own / "statm").read_text().split()[1])
    counts = [len(os.listdir(own / name)) for name in ("task", "fd")]
    return Usage(pages * os.sysconf("SC_PAGE_SIZE") / 2**20, *counts, (own / "maps").read_text().count("\n"))
