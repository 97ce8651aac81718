"""Profiling that a running job is told to start, by a change of `profiler_config.json`."""

import atexit
import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ._options import ProfilerActivity
from .profiler import _prints_errors, profile, tensorboard_trace_handler
from .scheduler import Schedule

__all__ = ["init", "set_state", "start", "step"]

_Config = dict[str, Any]
_SWITCHES = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules")
_DEFAULTS: _Config = {
    "activities": ["CPU", "NPU"],
    "prof_dir": "./",
    "analyse": False,
    **dict.fromkeys(_SWITCHES, False),
    "active": 1,
    "warmup": 0,
    "start_step": 0,
    "is_rank": False,
    "rank_list": [],
}


@dataclass
class _Job:
    step: int = 0
    file: Path | None = None
    text: str = ""
    # A change of the file that waits for its step.
    request: _Config | None = None
    running: profile | None = None
    steps_left: int = 0


_job = _Job()


def _begin(config: _Config) -> None:
    rank = (
        torch.distributed.get_rank() if torch.distributed.is_initialized() else int(os.environ.get("RANK", 0))
    )
    if config["is_rank"] and rank not in config["rank_list"]:
        return
    steps = Schedule(0, config["active"], config["warmup"], repeat=1)
    _job.running = profile(
        activities=[ProfilerActivity[name.upper()] for name in config["activities"]],
        schedule=steps,
        on_trace_ready=tensorboard_trace_handler(config["prof_dir"], analyse_flag=config["analyse"]),
        **{name: config[name] for name in _SWITCHES},
    )
    _job.steps_left = steps.warmup + steps.active
    _job.running.start()
    for key, value in config.get("metadata", {}).items():
        _job.running.add_metadata_json(key, json.dumps(value))


def _end() -> None:
    running, _job.running = _job.running, None
    if running is not None:
        running.stop()


@_prints_errors
def init(path: str) -> None:
    """Watches the file in that folder, and writes one with the defaults if there is none."""
    if _job.file is not None:
        warnings.warn("dynamic_profile has been initialized already.", stacklevel=3)
        return
    file = Path(path, "profiler_config.json").absolute()
    file.parent.mkdir(parents=True, exist_ok=True)
    if not file.exists():
        # Other ranks must never read half of it.
        draft = file.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(_DEFAULTS, indent=4))
        draft.replace(file)
    _job.file, _job.text = file, file.read_text()
    # A file that is there before the job starts may name a later step.
    config = _DEFAULTS | json.loads(_job.text)
    _job.request = config if config["start_step"] > 0 else None
    atexit.register(_end)


@_prints_errors
def start(config_path: str | None = None) -> None:
    """Profiles the next steps as that file says, or the watched one."""
    if _job.file is None or _job.running is not None:
        raise RuntimeError("it needs an earlier init, and no profile that is running")
    _begin(_DEFAULTS | json.loads(Path(config_path or _job.file).read_text()))


@_prints_errors
def step() -> None:
    """Call it after each step. It does nothing before `init`."""
    if _job.file is None:
        return
    _job.step += 1
    if _job.running is not None:
        _job.running.step()
        _job.steps_left -= 1
        if _job.steps_left == 0:
            _end()
        return
    if (text := _job.file.read_text()) != _job.text:
        _job.text = text
        _job.request = _DEFAULTS | json.loads(text)
    if _job.request is None or _job.request["start_step"] > _job.step:
        return
    config, _job.request = _job.request, None
    if config["start_step"] in (-1, _job.step):
        _begin(config)
    else:
        warnings.warn(
            f"start_step {config['start_step']} has passed: this is step {_job.step}.", stacklevel=3
        )


@_prints_errors
def set_state(state_step: dict[str, int]) -> None:
    """For a job that resumes. `cur_step` is the number of steps that it has taken."""
    taken = state_step.get("cur_step", 0)
    if not isinstance(taken, int) or taken < 0:
        raise ValueError(f"cur_step must be a whole number from 0, not {taken!r}")
    _job.step = taken
