"""Streams and events. They are PyTorch's generic ones, with the vendor's names added."""

import ctypes
import os
import struct
from collections.abc import Callable
from typing import Any

import torch

from anypu._native import C

from ..utils._error_code import ErrCode, pta_error
from ._device import (
    DeviceLike,
    current_device,
    device_count,
    device_index,
    existing_index,
    init,
    starts_a_card,
)

# Bound now, since programs point these names of torch.accelerator at the functions below.
_current_stream, _set_stream = torch.accelerator.current_stream, torch.accelerator.set_stream
_NPU = torch._C._autograd.DeviceType.PrivateUse1.value
_IPC_HANDLE = struct.Struct("iiQ")


def _check_exists(stream_id: int = 0, device_index: int = 0, device_type: int = _NPU) -> None:
    is_device = device_type == _NPU and 0 <= device_index < device_count()
    if not (is_device and 0 <= stream_id < C.npu.stream_count(device_index)):
        C.npu.note_finding(
            "stream-limit",
            "Stream",
            f"A card has no stream {stream_id} on device {device_index} of type {device_type}.",
            evidence="Ascend/pytorch torch_npu/csrc/npu/Stream.cpp",
            instead="Take the three numbers from a stream that exists.",
            code=1,
        )


class Stream(torch.Stream):
    """A queue of work that runs beside the caller and beside other streams.

    A negative priority is high. As on a card, streams come in turn from a pool of 32 for each priority.
    """

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **identity: int) -> "Stream":
        handle, is_sync_launch = identity.pop("stream_ptr", None), identity.pop("is_sync_launch", False)
        if identity:
            stream = super().__new__(cls, **identity)
            _check_exists(**identity)
            return stream
        index = existing_index(None if device_index(device) < 0 else device)
        if not (handle or is_sync_launch):
            return super().__new__(cls, torch.device("npu", index), priority=priority)
        if handle and (priority or is_sync_launch):
            message = "An external stream takes neither a priority nor is_sync_launch"
            raise RuntimeError(message + pta_error(ErrCode.PARAM))
        number = (
            C.npu.stream_id_of_handle(index, handle) if handle else C.npu.next_sync_launch_stream_id(index)
        )
        return super().__new__(cls, stream_id=number, device_index=index, device_type=_NPU)

    @property
    def priority(self) -> int:
        C.npu.note_finding(
            "stream-limit",
            "Stream.priority",
            "A card's streams do not tell their priority.",
            evidence="Ascend/pytorch torch_npu/csrc/npu/Stream.cpp",
            instead="Remember the number that made the stream.",
            code=7,
            words="NPU dose not support Stream.get_priority()",
        )
        return C.npu.stream_priority(self)

    @property
    def npu_stream(self) -> int:
        return C.npu.stream_handle(self)

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.npu_stream)

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: torch.Event) -> None:
        if isinstance(event, _InterprocessEvent):
            event.wait(self)
        else:
            super().wait_event(event)

    def wait_stream(self, stream: torch.Stream) -> None:
        """PyTorch's takes no keyword."""
        super().wait_stream(stream)

    def set_data_preprocess_stream(self, is_data_preprocess_stream: bool = False) -> None:
        """A hint to a card's scheduler. It is stored and has no effect."""
        self._is_data_preprocess_stream = is_data_preprocess_stream

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream device={self.device} npu_stream={C.npu.stream_handle(self):#x}>"


class SyncLaunchStream(Stream):
    """One of four streams whose launches bypass the host's queue on a card. Its work is still queued."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **kwargs: int) -> Any:
        return super().__new__(cls, device, priority, is_sync_launch=True, **kwargs)

    def __repr__(self) -> str:
        return super().__repr__().replace("Stream", "SyncLaunchStream")


def _has_a_queue_per_stream() -> bool:
    variable = os.environ.get
    has_queue = variable("TASK_QUEUE_ENABLE") != "0" and variable("ASCEND_LAUNCH_BLOCKING", "0") == "0"
    return has_queue and variable("PER_STREAM_QUEUE") == "1"


class ExternalStream(Stream):
    """Wraps a stream's handle. As on a card, it can be neither queried nor waited for by itself."""

    def __new__(cls, stream_ptr: int, device: DeviceLike = None, **kwargs: int) -> Any:
        return super().__new__(cls, device, stream_ptr=stream_ptr, **kwargs)

    @property
    def npu_stream(self) -> int:
        if _has_a_queue_per_stream():
            C.npu.refuse_for_external_stream("Stream.npu_stream", "not supported in NPUStream::stream()")
        return super().npu_stream

    def query(self) -> bool:
        C.npu.refuse_for_external_stream("Stream.query", "Cannot query external NPU stream status")
        return super().query()

    def synchronize(self) -> None:
        C.npu.refuse_for_external_stream("Stream.synchronize", "not supported in NPUStream::synchronize")
        super().synchronize()


class Event(torch.Event):
    """Marks a point in a stream. A waiting thread always sleeps, whatever `blocking` says."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> "Event":
        if interprocess:
            if enable_timing:
                raise RuntimeError("An interprocess event cannot be timed" + pta_error(ErrCode.PARAM))
            return _InterprocessEvent.of(C.npu.SharedEvent())
        return super().__new__(cls, "npu", enable_timing=enable_timing, blocking=blocking)

    def ipc_handle(self) -> bytes:
        """What `from_ipc_handle` takes in another process, for as long as this event lives."""
        raise RuntimeError("Only an Event(interprocess=True) can be shared" + pta_error(ErrCode.PARAM))

    @classmethod
    def from_ipc_handle(cls, device: DeviceLike, ipc_handle: bytes = b"", *, handle: bytes = b"") -> "Event":
        """`handle` is the vendor's name for `ipc_handle`."""
        ipc_handle = ipc_handle or handle
        if len(ipc_handle) != _IPC_HANDLE.size:
            raise ValueError("This is not the handle of an npu event" + pta_error(ErrCode.VALUE))
        event = _InterprocessEvent.of(C.npu.SharedEvent(_IPC_HANDLE.unpack(ipc_handle)))
        event._opened_on = torch.device("npu", device_index(device))
        return event

    def elapsed_time(self, end_event: torch.Event) -> float:
        """Milliseconds from this event to the other. As on a card, it waits for both."""
        for event in (self, end_event):
            if isinstance(event, torch.Event):
                event.synchronize()
        return C.npu.elapsed_time(self, end_event)

    def recorded_time(self) -> int:
        """Waits for a timed event, and returns when it was reached, in microseconds."""
        return C.npu.recorded_time(self)

    @property
    def npu_event(self) -> int:
        return self.event_id

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Event {f'{self.npu_event:#x}' if self.npu_event else 'uninitialized'}>"


class _InterprocessEvent(Event):
    """Stands for the latest record of any process. It is recorded as a plain event too, for the sanitizer."""

    _shared: Any
    _opened_on: torch.device | None = None

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        recorded_on = super().device
        return self._opened_on or recorded_on if recorded_on.index is None else recorded_on

    @classmethod
    def of(cls, shared: Any) -> "_InterprocessEvent":
        event = torch.Event.__new__(cls, "npu")
        event._shared = shared
        return event

    def ipc_handle(self) -> bytes:
        return _IPC_HANDLE.pack(*self._shared.address())

    def record(self, stream: torch.Stream | None = None) -> None:
        stream = current_stream() if stream is None else stream
        super().record(stream)
        self._shared.record(stream)

    def wait(self, stream: torch.Stream | None = None) -> None:
        stream = current_stream() if stream is None else stream
        super().wait(stream)
        self._shared.block(stream)

    def query(self) -> bool:
        return self._shared.query() and super().query()

    def synchronize(self) -> None:
        super().synchronize()
        self._shared.synchronize()


def _known_stream(stream_id: int, index: int) -> Stream:
    return torch.Stream.__new__(Stream, stream_id=stream_id, device_index=index, device_type=_NPU)


def current_stream(device: DeviceLike = None) -> Stream:
    if torch.compiler.is_dynamo_compiling():
        # The one spelling that Dynamo can follow.
        traced: Any = _current_stream(*([] if device is None else [device]))
        return traced
    index = existing_index(device)
    starts_a_card("torch.npu.current_stream")
    return _known_stream(C.npu.current_stream_id(index), index)


def default_stream(device: DeviceLike = None) -> Stream:
    init()
    return _known_stream(0, existing_index(device))


def set_stream(stream: torch.Stream | None) -> None:
    """Selects the stream, and its device, for this thread."""
    if stream is not None:
        _set_stream(stream)


class StreamContext:
    """Selects a stream, and its device, for a block. None does nothing."""

    def __init__(self, stream: torch.Stream | None = None, *, stream_ctx: torch.Stream | None = None) -> None:
        """`stream_ctx` is the vendor's name for `stream`."""
        self.stream = stream_ctx if stream is None else stream
        self._outer: list[tuple[Stream, int]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._outer.append((current_stream(self.stream.device), current_device()))
            set_stream(self.stream)

    def __exit__(self, *_: Any) -> None:
        if self.stream is not None:
            outer_stream, outer_device = self._outer.pop()
            set_stream(outer_stream)
            C.npu.set_device(outer_device)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


def launch_host_function(op_stream: torch.Stream, fn: Callable[[Any], object], user_data: object) -> None:
    """The stream calls `fn(user_data)` when it gets there, and waits for it."""
    with stream(op_stream):
        C.npu.launch_python("host function", lambda: fn(user_data), {}, set())


def change_report_thread(op_stream: torch.Stream) -> None:
    """On a card a thread subscribes to run the host functions of a stream. Here the stream has its own."""


def sleep(cycles: int) -> None:
    """Keeps the current stream busy for a nanosecond a cycle, as `torch.cuda._sleep` does for tests."""
    C.npu.Hold(cycles * 1e-9)
