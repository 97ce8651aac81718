"""What switching the device on adds to `import torch`."""

import statistics
import subprocess
import sys

# Autoload is off, so that the second import holds all of the cost, and none of the first one's noise.
TIMER = """
import time
start = time.perf_counter(); import torch
middle = time.perf_counter(); import torch_npu
print(middle - start, time.perf_counter() - middle)
"""

if __name__ == "__main__":
    run = [sys.executable, "-m", "_anypu_launch", "run", "env", "TORCH_DEVICE_BACKEND_AUTOLOAD=0"]
    runs = [subprocess.check_output([*run, sys.executable, "-c", TIMER]).split() for _ in range(7)]
    torch_seconds, npu_seconds = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    print(f"\nimport torch takes {torch_seconds:.2f} s, and switching npu on adds {npu_seconds:.2f} s")
