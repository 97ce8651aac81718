"""PERF_DUMP_CONFIG=enable:true logs when each outermost module is called."""

import logging
import os
import time
import uuid
from pathlib import Path

import torch

from ..utils._error_code import ErrCode, pta_error


class _StepTimes:
    def __init__(self) -> None:
        self._depth = 0
        self._log: logging.Logger | None = None
        self._previous = 0

    def enter(self, module: torch.nn.Module, _: object) -> None:
        self._depth += 1
        if self._depth > 1 or isinstance(module, torch.nn.modules.loss._Loss):
            return
        now = int(time.time() * 1000)
        if self._log is None:
            self._log = _open_log()
        else:
            self._log.info("[STEPTIME]:%d,%d", self._previous, now)
        self._previous = now

    def leave(self, *_: object) -> None:
        self._depth -= 1


def _open_log() -> logging.Logger:
    folder = Path(os.environ.get("PERF_DUMP_PATH", ""))
    if not (folder.is_absolute() and folder.is_dir()):
        raise RuntimeError(
            f"PERF_DUMP_PATH must be an absolute path of a folder, not '{folder}'" + pta_error(ErrCode.VALUE)
        )
    path = folder / f"perf_pt_{os.getpid()}_{torch.accelerator.current_device_index()}.log"
    path.touch(0o640)
    from logging.handlers import RotatingFileHandler

    log = logging.Logger("steps")
    log.addHandler(RotatingFileHandler(path, maxBytes=50 << 20, backupCount=3))
    job = os.environ.get("MASTER_ADDR", "127.0.0.1"), os.environ.get("MASTER_PORT", "8888")
    log.info("[LOCALUUID]:%s\n[FRAMEWORK]:PyTorch\n[UUID]:%s_%s", uuid.uuid4(), *job)
    return log


def start_if_asked() -> None:
    if "enable:true" in os.environ.get("PERF_DUMP_CONFIG", "").lower().replace(" ", "").split(","):
        times = _StepTimes()
        torch.nn.modules.module.register_module_forward_pre_hook(times.enter)
        torch.nn.modules.module.register_module_forward_hook(times.leave, always_call=True)
