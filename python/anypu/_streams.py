"""Streams and events: PyTorch's own, completed on the CPU, where PyTorch has no events."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from ._device import DeviceLike
from ._native import C


class CpuStream(torch.Stream):
    """Work on the CPU is done by the time it has been issued, so only other devices need waiting for."""

    def wait_event(self, event: torch.Event) -> None:
        event.synchronize()

    def wait_stream(self, other: torch.Stream) -> None:
        other.synchronize()

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        if event is None:
            event = create_event(device="cpu")
        event.record(self)
        return event


C.portable.set_cpu_stream(CpuStream("cpu"))

if TYPE_CHECKING:

    def current_stream(device: DeviceLike = None) -> torch.Stream: ...
else:
    current_stream = C.portable.current_stream


def create_stream(device: DeviceLike = None, priority: int = 0) -> torch.Stream:
    """Another stream of the device; the CPU has just one. A lower priority runs first."""
    return C.portable.create_stream(device, priority)


def create_event(
    enable_timing: bool = False, blocking: bool = False, device: DeviceLike = None
) -> torch.Event:
    """An event that is not yet recorded."""
    chosen = C.portable.started_device(device)
    if chosen.type == "cpu":
        return C.portable.CpuEvent(enable_timing)
    return torch.Event(chosen, enable_timing=enable_timing, blocking=blocking)


def use_stream(stream: torch.Stream | None) -> AbstractContextManager[Any]:
    """Makes the stream and its device current for a `with` block. None changes nothing."""
    if stream is None or isinstance(stream, CpuStream | torch.cpu.Stream):
        return nullcontext(stream)
    if not isinstance(stream, torch.Stream):
        raise TypeError(f"use_stream: expected a torch.Stream, but got {type(stream).__name__}")
    # A stream object remembers what to restore, so each block gets its own.
    return torch.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )
