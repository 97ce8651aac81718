"""Step time and peak memory on `npu` over the CPU's. Arguments select workloads by name."""

import sys

from interleave import Side, compare
from workloads import WORKLOADS


def main(wanted: list[str]) -> None:
    print(f"\n{'npu against the CPU':24}{'cpu ms':>10}{'npu ms':>10}{'time':>8}{'peak memory':>14}")
    for name in WORKLOADS:
        if wanted and not any(part in name for part in wanted):
            continue
        cpu, npu = compare(name, [Side("cpu"), Side("npu", options=())])
        times = f"{cpu.median * 1e3:10.2f}{npu.median * 1e3:10.2f}{npu.over(cpu):8.2f}"
        print(f"{name:24}{times}{npu.peak_bytes / cpu.peak_bytes:14.2f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
