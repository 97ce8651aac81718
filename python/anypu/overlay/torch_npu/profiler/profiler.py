import functools
import json
import os
import re
import sys
import threading
import uuid
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from anypu._native import C

from ..npu._device import synchronize
from . import _folder
from ._options import ProfilerActivity, _ExperimentalConfig

__all__ = ["analyse", "profile", "tensorboard_trace_handler"]

# PyTorch writes an event's name into its trace with quotes and control characters as they are.
_NAME = re.compile(r'(?<="name": )"(.*)"(?=,\s+"pid": )')
_child_thread = threading.local()


def _escape_name(found: re.Match[str]) -> str:
    try:
        return json.dumps(json.loads(found[0]))
    except ValueError:
        return json.dumps(found[1])


def _prints_errors(method: Callable[..., None]) -> Callable[..., None]:
    """As on a card, a profiler that fails does not stop the training. A device that fails does."""

    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            method(*args, **kwargs)
        except C.npu.DeviceFailure:
            raise
        except Exception as error:
            print(f"[ERROR] profiler: {method.__name__} failed: {error}", file=sys.stderr)

    return guarded


class profile:
    """Like `torch.profiler.profile`, and like the vendor's without `key_averages` and `events`."""

    # Of the thread that is being profiled, for others to join.
    _recording: Any = None

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], torch.profiler.ProfilerAction] | None = None,
        on_trace_ready: Callable[["profile"], None] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
        execution_trace_observer: Any = None,
        custom_trace_id_callback: Callable[[], str] | None = None,
        use_cuda: bool | None = None,
    ) -> None:
        chosen = set(activities or ProfilerActivity)
        if not chosen <= set(ProfilerActivity):
            warnings.warn(
                "activities may hold only torch_npu.profiler.ProfilerActivity; using both.", stacklevel=2
            )
            chosen = set(ProfilerActivity)
        if ProfilerActivity.NPU in chosen and not C.npu.has_profiler_timeline:
            warnings.warn("This PyTorch cannot record the device's timeline; 2.12 can.", stacklevel=2)
        # Kernels take their names and steps from the host's operators, so those are always recorded.
        kinds = [torch.profiler.ProfilerActivity.CPU]
        kinds += [torch.profiler.ProfilerActivity.PrivateUse1] if ProfilerActivity.NPU in chosen else []
        self.experimental_config = experimental_config
        self._metadata: dict[str, object] = {}
        self._trace_id, self._trace_id_callback = "", custom_trace_id_callback
        self._trace_text: str | None = None
        self.on_trace_ready = on_trace_ready
        # Newer releases warn of the keyword itself.
        modules: dict[str, Any] = {"with_modules": True} if with_modules else {}
        self._inner = torch.profiler.profile(
            activities=kinds,
            schedule=schedule,
            on_trace_ready=lambda _: self._finish_trace(),
            execution_trace_observer=execution_trace_observer,
            custom_trace_id_callback=self._begin_trace,
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            with_stack=with_stack,
            with_flops=with_flops,
            **modules,
            experimental_config=torch._C._profiler._ExperimentalConfig(verbose=with_stack),
        )

    def __enter__(self) -> "profile":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def step_num(self) -> int:
        return self._inner.step_num

    @_prints_errors
    def start(self) -> None:
        self._advance(self._inner.start)

    @_prints_errors
    def stop(self) -> None:
        self._advance(self._inner.stop)

    @_prints_errors
    def step(self) -> None:
        self._advance(self._inner.step)

    def get_trace_id(self) -> str:
        """Each cycle of the schedule has its own. It is empty before the first."""
        return self._trace_id

    def set_custom_trace_id_callback(self, callback: Callable[[], str]) -> None:
        self._trace_id_callback = callback

    @classmethod
    @_prints_errors
    def enable_profiler_in_child_thread(
        cls,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
    ) -> None:
        """Adds this thread to the profile that is running, whose options then hold for it too."""
        if (running := profile._recording) is not None and not torch.autograd._profiler_enabled():
            _child_thread.before = C.npu.ThreadProfiling()
            running.install()

    @classmethod
    @_prints_errors
    def disable_profiler_in_child_thread(cls) -> None:
        try:
            synchronize()
        finally:
            if (before := vars(_child_thread).pop("before", None)) is not None:
                before.install()

    def add_metadata(self, key: str, value: str) -> None:
        self._metadata[key] = value

    @_prints_errors
    def add_metadata_json(self, key: str, value: str) -> None:
        self._metadata[key] = json.loads(value)

    @_prints_errors
    def export_chrome_trace(self, output_path: str) -> None:
        if not os.fspath(output_path).endswith(".json"):
            raise ValueError(f"the path must end in .json, not {output_path!r}")
        self._write_trace(Path(output_path))

    @_prints_errors
    def export_stacks(self, output_path: str, metric: str = "self_cpu_time_total") -> None:
        self._inner.export_stacks(output_path, metric.replace("npu", "cuda"))

    @_prints_errors
    def export_memory_timeline(self, output_path: str, device: str | None = None) -> None:
        self._inner.export_memory_timeline(output_path, device or "npu:0")

    def _advance(self, transition: Callable[[], None]) -> None:
        profile._recording = None
        transition()
        if torch.autograd._profiler_enabled():
            profile._recording = C.npu.ThreadProfiling()

    def _begin_trace(self) -> str:
        self._trace_id, self._trace_text = uuid.uuid4().hex.upper(), None
        try:
            chosen = self._trace_id if self._trace_id_callback is None else self._trace_id_callback()
            if not isinstance(chosen, str) or len(chosen) > 1024:
                raise TypeError(f"it gave {chosen!r:.60}, and not a text of at most 1024 characters")
            self._trace_id = chosen
        except Exception as error:
            warnings.warn(f"custom_trace_id_callback is ignored: {error}", stacklevel=1)
        # PyTorch puts it into its trace without escaping it.
        return re.sub(r"[^\w .:-]", "_", self._trace_id)

    def _finish_trace(self) -> None:
        if self.on_trace_ready is not None:
            self.on_trace_ready(self)
        elif (parent := _folder.work_folder()) is not None:
            self._write_folder(parent, None)

    def _write_trace(self, path: Path) -> None:
        # PyTorch can export a trace only once.
        if self._trace_text is None:
            self._inner.export_chrome_trace(str(path))
            self._trace_text = _NAME.sub(_escape_name, path.read_text(errors="replace"))
        path.write_text(self._trace_text)

    def _write_folder(self, parent: Path, worker_name: str | None) -> Path:
        folder = _folder.new_folder(parent, worker_name)
        _folder.write_raw(
            folder, self._inner, self._write_trace, {**self._metadata, "trace_id": self._trace_id}
        )
        return folder


_KinetoProfile = profile


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[profile], None]:
    """Writes the vendor's folder. Without `analyse_flag` it holds only the raw records, for `analyse`."""

    def write(profiler: profile) -> None:
        folder = profiler._write_folder(Path(dir_name or _folder.work_folder() or "."), worker_name)
        if analyse_flag:
            _folder.analyse_folder(folder)

    return write


@_prints_errors
def analyse(
    profiler_path: str, max_process_number: int = 1, export_type: str | list[str] | None = None
) -> None:
    """Writes the trace and the tables of a profile's folder, or of each one in a folder, in this process."""
    if "db" in (export_type or ()):
        warnings.warn("anypu's profiler writes no database, and exports text instead.", stacklevel=3)
    for folder in _folder.folders_in(Path(profiler_path)):
        _prints_errors(_folder.analyse_folder)(folder)
