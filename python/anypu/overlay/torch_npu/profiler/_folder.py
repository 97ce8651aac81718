"""The folder of one profile. It has the raw records, and an analysis adds the trace and the tables."""

import datetime
import json
import os
import shutil
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ._tables import operator_rows, write_tables

_RAW = "FRAMEWORK"
_SUFFIX = "_ascend_pt"


def work_folder() -> Path | None:
    work = os.environ.get("ASCEND_WORK_PATH")
    return Path(work, "profiling_data") if work else None


def new_folder(parent: Path, worker_name: str | None) -> Path:
    now = datetime.datetime.now().strftime("%Y%m%d%H%M%S%f")[:-3]
    folder = parent / f"{worker_name or socket.gethostname()}_{os.getpid()}_{now}{_SUFFIX}"
    (folder / _RAW).mkdir(parents=True)
    return folder


def write_raw(
    folder: Path, profiler: Any, write_trace: Callable[[Path], None], metadata: Mapping[str, Any]
) -> None:
    """Takes PyTorch's profiler."""
    write_trace(folder / _RAW / "trace.json")
    records = {
        "operators": list(operator_rows(profiler.events())),
        "with_device": torch.profiler.ProfilerActivity.PrivateUse1 in profiler.activities,
        "with_memory": bool(profiler.profile_memory),
    }
    (folder / _RAW / "records.json").write_text(json.dumps(records))
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else None
    info = {"rank_id": rank, "torch_version": torch.__version__, "source": "anypu"}
    (folder / f"profiler_info{'' if rank is None else f'_{rank}'}.json").write_text(json.dumps(info))
    (folder / "profiler_metadata.json").write_text(json.dumps(metadata))


def folders_in(path: Path) -> list[Path]:
    """A profile's folder itself, or those directly in it."""
    found = [path] if (path / _RAW).is_dir() else sorted(path.glob(f"*{_SUFFIX}"))
    if not found:
        raise FileNotFoundError(f"there is no profile in {path}")
    return found


def analyse_folder(folder: Path) -> None:
    if not (folder / _RAW / "records.json").exists():
        raise ValueError(f"{folder} holds no raw records of anypu's. Only the toolkit can read a card's")
    records = json.loads((folder / _RAW / "records.json").read_text())
    output = folder / "ASCEND_PROFILER_OUTPUT"
    output.mkdir(exist_ok=True)
    shutil.copyfile(folder / _RAW / "trace.json", output / "trace_view.json")
    write_tables(output, records["operators"], records["with_device"], records["with_memory"])
