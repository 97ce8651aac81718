"""`npu` against a back end that uses PyTorch's stock fallback, as OpenReg does."""

import os
import subprocess
import sys
from pathlib import Path

from interleave import Side, compare

BENCH = Path(__file__).parent
BUILD = BENCH.parent / "build/copying_device"


def main() -> None:
    package = subprocess.check_output([sys.executable, "-m", "_anypu_launch", "cmake-dir"], text=True).strip()
    configure = [
        "-S",
        BENCH.parent / "tests/support/copying_device",
        "-B",
        BUILD,
        f"-Danypu_DIR={package}",
        "-DCMAKE_BUILD_TYPE=Release",
    ]
    for arguments in (configure, ["--build", BUILD]):
        subprocess.run(["cmake", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    os.environ["COPYING_DEVICE_LIBRARY"] = str(BUILD / "libforeign_device.so")

    print(f"\n{'the copying fallback':24}{'its ms':>10}{'npu ms':>10}{'times faster':>14}")
    for name in ("small transformer", "medium transformer", "convolutional net", "1,000 tiny adds"):
        copying, npu = compare(name, [Side("copying"), Side("npu", options=())], turns=15)
        print(
            f"{name:24}{copying.median * 1e3:10.2f}{npu.median * 1e3:10.2f}{copying.over(npu):14.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
