"""Each device query against the torch.accelerator call that it replaces."""

import timeit

import torch

import anypu

PAIRS = [
    ("device()", "current_accelerator()"),
    ("device_type()", "current_accelerator().type"),
    ("device_index()", "current_device_index()"),
    ("device_count()", "device_count()"),
    ("is_available(kind)", "is_available()"),
    ("set_device(0)", "set_device_index(0)"),
    ("current_stream()", "current_stream()"),
    ("synchronize()", "synchronize()"),
    ("memory().allocated", "memory_allocated()"),
    ("reset_peak_memory()", "reset_peak_memory_stats()"),
    ("empty_cache()", "empty_cache()"),
]
ROUNDS = 25
CALLS = 2000


def main() -> None:
    # Most of the peers raise without an accelerator.
    if not anypu.is_available():
        anypu.npu.enable()
    torch.ones(1, device=anypu.device()).item()
    names = {"anypu": anypu, "accelerator": torch.accelerator, "kind": anypu.device_type()}

    print(f"Device queries on {anypu.device()}, ns a call, best of {ROUNDS} interleaved rounds")
    print(f"{'anypu':<22}{'torch.accelerator':<29}{'anypu':>8}{'torch':>8}{'ratio':>7}")
    for ours, theirs in PAIRS:
        timers = [timeit.Timer(call, globals=names) for call in (f"anypu.{ours}", f"accelerator.{theirs}")]
        rounds = [[timer.timeit(CALLS) / CALLS * 1e9 for timer in timers] for _ in range(ROUNDS)]
        our_time, their_time = map(min, zip(*rounds, strict=True))
        print(f"{ours:<22}{theirs:<29}{our_time:>8.0f}{their_time:>8.0f}{our_time / their_time:>7.2f}")


if __name__ == "__main__":
    main()
