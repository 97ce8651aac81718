"""What the sanitizer costs: step time, and memory over 100,000 launches that the host never waits for."""

import subprocess
import sys

from interleave import Side, compare

GROWTH = """
import resource, torch
x, streams = torch.zeros(100_000, device="npu"), [torch.npu.current_stream(), torch.npu.Stream()]
for launch in range(120_000):
    if launch == 20_000:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    streams[launch % 2].wait_stream(streams[1 - launch % 2])
    with streams[launch % 2]:
        x[launch % 100_000].add_(1) if launch % 3 else x[:100] * 2
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)
"""


def main() -> None:
    print(f"\n{'--sanitize':24}{'off ms':>10}{'on ms':>10}{'time':>8}")
    for name in ("small transformer", "medium transformer"):
        off, on = compare(name, [Side("npu", ()), Side("npu", ("--sanitize",))])
        print(f"{name:24}{off.median * 1e3:10.2f}{on.median * 1e3:10.2f}{on.over(off):8.2f}")
    command = [sys.executable, "-m", "_anypu_launch", "run", "--sanitize", sys.executable, "-c", GROWTH]
    print(f"peak memory grew by {float(subprocess.check_output(command)):.1f} MiB over 100,000 launches")


if __name__ == "__main__":
    main()
