import datetime
import functools
import json
import os
import re
import socket
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from anypu._native import C

from ._options import ProfilerActivity, _ExperimentalConfig
from ._tables import write_tables

# PyTorch writes an event's name into its trace with quotes and control characters as they are.
_NAME = re.compile(r'(?<="name": )"(.*)"(?=,\s+"pid": )')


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
        # Newer releases warn of the keyword itself.
        modules: dict[str, Any] = {"with_modules": True} if with_modules else {}
        self._inner = torch.profiler.profile(
            activities=kinds,
            schedule=schedule,
            on_trace_ready=on_trace_ready and (lambda _: on_trace_ready(self)),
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
        self._inner.start()

    @_prints_errors
    def stop(self) -> None:
        self._inner.stop()

    @_prints_errors
    def step(self) -> None:
        self._inner.step()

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

    def _write_trace(self, path: Path) -> None:
        self._inner.export_chrome_trace(str(path))
        text = path.read_text(errors="replace")
        path.write_text(_NAME.sub(_escape_name, text))

    def _write_folder(self, folder: Path) -> None:
        output = folder / "ASCEND_PROFILER_OUTPUT"
        output.mkdir(parents=True)
        self._write_trace(output / "trace_view.json")
        write_tables(output, self._inner.events(), self._inner.profile_memory)

        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else None
        info = {"rank_id": rank, "torch_version": torch.__version__, "source": "anypu"}
        (folder / f"profiler_info{'' if rank is None else f'_{rank}'}.json").write_text(json.dumps(info))
        (folder / "profiler_metadata.json").write_text(json.dumps(self._metadata))


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[profile], None]:
    """Writes the vendor's folder. There is no raw form to analyse later, so tables are written at once."""

    def write(profiler: profile) -> None:
        work = os.environ.get("ASCEND_WORK_PATH")
        parent = Path(dir_name or (Path(work, "profiling_data") if work else "."))
        now = datetime.datetime.now().strftime("%Y%m%d%H%M%S%f")[:-3]
        profiler._write_folder(
            parent / f"{worker_name or socket.gethostname()}_{os.getpid()}_{now}_ascend_pt"
        )

    return write
