"""Saving a checkpoint while training goes on."""

import copy
import logging
import os
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from anypu._integration.failures import failing_the_process

# One thread, so that saves finish in the order of their calls. Python waits for it at exit.
_writer = ThreadPoolExecutor(1, "save_async")
# The vendor's replaces PyTorch's, which needs no change here.
load = torch.load


def save_async(
    obj: object, f: Any, *args: Any, model: torch.nn.Module | None = None, **kwargs: Any
) -> Future[None]:
    """Takes `torch.save`'s arguments. What it saves is the state at the call, whatever changes afterwards.

    A path is replaced only by a complete file. A failure is logged, and is in the returned future too.
    """
    if not kwargs.get("_use_new_zipfile_serialization", True):
        raise RuntimeError("save_async writes only the zip format")
    state = copy.deepcopy(obj)
    module = torch.get_device_module("npu")
    copied = [module.current_stream(index).record_event() for index in range(module.device_count())]

    @failing_the_process()
    def write() -> None:
        try:
            for index, event in enumerate(copied):
                # Leaves the program's own streams free to run ahead.
                module.set_stream(module.Stream(index))
                event.synchronize()
            _save_whole(state, f, *args, **kwargs)
        except BaseException:
            logging.getLogger("torch_npu").exception("save_async could not write %s", f)
            raise

    return _writer.submit(write)


def _save_whole(state: object, target: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(target, str | os.PathLike):
        torch.save(state, target, *args, **kwargs)
        return
    path = Path(target).resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        torch.save(state, Path(folder, path.name), *args, **kwargs)
        Path(folder, path.name).replace(path)
