"""The vendor's older profiler, which records one step and ends the program."""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from .. import profiler
from ._error_code import ErrCode, prof_error

_SHARED_OPTIONS = {"record_shapes", "profile_memory", "with_stack"}
_OPTIONS = {
    "TORCH": _SHARED_OPTIONS
    | {"enabled", "use_cuda", "with_flops", "use_kineto", "use_cpu", "use_npu_simple"},
    "ASCEND_PROFILER": _SHARED_OPTIONS | {"activities", "schedule"},
}


def Singleton(cls: type) -> Callable[..., Any]:
    """Every call gives the object that the first made."""
    made: list[object] = []

    @functools.wraps(cls, updated=())
    def only(*args: Any, **kwargs: Any) -> Any:
        if not made:
            made.append(cls(*args, **kwargs))
        return made[0]

    return only


@Singleton
class Profile:
    """Call `start` and `end` around each step. Any other `profile_type` than the two records nothing."""

    def __init__(
        self,
        start_step: int = 10,
        save_path: str = "./npu_profiling",
        profile_type: str | None = None,
        use_npu: bool = True,
        record_shape: bool = True,
        experimental_config: profiler._ExperimentalConfig | None = None,
        **kwargs: Any,
    ) -> None:
        self.start_step, self.save_path, self.profile_type = start_step, save_path, profile_type
        self.enable = profile_type in _OPTIONS
        self.step_count = 0
        self._is_in_step = False
        self.prof: Any = None
        if profile_type not in _OPTIONS:
            return
        if unknown := kwargs.keys() - _OPTIONS[profile_type]:
            message = f"{profile_type} takes {sorted(_OPTIONS[profile_type])}, and not {sorted(unknown)}"
            raise ValueError(message + prof_error(ErrCode.VALUE))
        os.makedirs(save_path, exist_ok=True)
        if profile_type == "TORCH":
            shared = {name: kwargs[name] for name in kwargs.keys() & {*_SHARED_OPTIONS, "with_flops"}}
            kinds = torch.profiler.ProfilerActivity
            self.prof = torch.profiler.profile(activities=None if use_npu else [kinds.CPU], **shared)
        else:
            self.prof = profiler.profile(
                on_trace_ready=profiler.tensorboard_trace_handler(save_path),
                experimental_config=experimental_config,
                **{"record_shapes": record_shape, **kwargs},
            )

    def _alternate(self, is_in_step: bool) -> None:
        if self._is_in_step == is_in_step:
            raise RuntimeError("Call start and end in turn" + prof_error(ErrCode.INTERNAL))
        self._is_in_step = is_in_step

    def start(self) -> None:
        self._alternate(True)
        self.step_count += self.enable
        if self.enable and self.step_count == self.start_step:
            self.prof.start()

    def end(self) -> None:
        self._alternate(False)
        if self.enable and self.step_count == self.start_step:
            self.prof.stop()
            if self.profile_type == "TORCH":
                name = time.strftime("torch_prof_%Y%m%d%H%M%S.json")
                self.prof.export_chrome_trace(os.path.join(self.save_path, name))
            sys.exit()
