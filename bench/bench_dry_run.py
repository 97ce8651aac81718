"""What a dry run costs: whole jobs with transformers' Trainer, and steps beside PyTorch's fake tensors."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

ANYPU = str(Path(sys.executable).parent / "anypu")
EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
JOBS = {
    "8B on 8": (8, "--model 8B"),
    "  10 times the ranks": (80, "--model 8B"),
    "  10 times the tokens": (8, "--model 8B --length 40960"),
    "  10 times the layers": (8, "--model 8B --layers 320"),
    "70B on 512": (512, "--model 70B --recompute"),
}


def cost_of(command: list[str]) -> tuple[float, float, float]:
    """Seconds, seconds of CPU, and the GiB of the largest process."""
    start = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise subprocess.CalledProcessError(status, command)
    return time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20


def print_jobs() -> None:
    print(f"\n{'two steps of Trainer':24}{'seconds':>9}{'of CPU':>9}{'GiB':>7}")
    for name, (ranks, options) in JOBS.items():
        dry = [ANYPU, "run", "--dry-run", "--memory", "1TiB", "--steps", "2", "--world", str(ranks)]
        seconds, cpu, memory = cost_of(
            [*dry, str(EXAMPLES / "fit_with_trainer.py"), "--fsdp", *options.split()]
        )
        print(f"{name:24}{seconds:9.1f}{cpu:9.1f}{memory:7.2f}", flush=True)


def time_steps(device: str) -> None:
    """Prints the CPU time of building an 8 B model and of its first two steps, and the peak in GiB."""
    import torch
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker
    from transformers import LlamaConfig, LlamaForCausalLM

    sys.path.append(str(EXAMPLES))
    from fit_with_trainer import SIZES, WORDS

    is_fake, tracker = device == "cpu", MemTracker()
    peak: Callable[[], int] = (
        (lambda: tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"])
        if is_fake
        else torch.npu.max_memory_allocated
    )
    start = time.process_time()
    with FakeTensorMode(allow_non_fake_inputs=True) if is_fake else nullcontext(), torch.device(device):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_key_value_heads=8, **SIZES["8B"]))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        if is_fake:
            tracker.track_external(model, optimizer)
        with tracker if is_fake else nullcontext():
            for _ in range(2):
                words = torch.randint(WORDS, (1, 4096))
                model(words, labels=words).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                tracker.reset_mod_stats()
    print(time.process_time() - start, peak() / 2**30)


def print_beside_fake_tensors() -> None:
    own = [sys.executable, __file__]
    fake, dry = (
        [float(word) for word in subprocess.run(command, capture_output=True, check=True).stdout.split()]
        for command in ([*own, "cpu"], [ANYPU, "run", "--dry-run", "--memory", "1TiB", *own, "npu"])
    )
    print(f"\n{'two steps of 8B':24}{'fake':>9}{'dry':>9}{'ratio':>7}")
    for index, name in enumerate(("seconds of CPU", "predicted GiB")):
        print(f"{name:24}{fake[index]:9.1f}{dry[index]:9.1f}{dry[index] / fake[index]:7.2f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        time_steps(sys.argv[1])
    else:
        print_jobs()
        print_beside_fake_tensors()
