"""Attention-FFN disaggregation: the context that the schedulers of both sides read."""

import torch

from anypu._native import C

__all__ = ["create_schedule_context_holder"]

attention_worker_scheduler = torch.ops.npu.attention_worker_scheduler
attention_worker_scheduler_ = torch.ops.npu.attention_worker_scheduler_
ffn_worker_scheduler = torch.ops.npu.ffn_worker_scheduler
ffn_worker_scheduler_ = torch.ops.npu.ffn_worker_scheduler_


class ScheduleContextHolder:
    """Keeps a context alive. A window is the `data_ptr()` and size of a tensor that the caller must keep."""

    def __init__(
        self,
        schedule_mode: int,
        session_num: int,
        micro_batch_num: int,
        micro_batch_size: int,
        selected_expert_num: int,
        expert_num: int,
        attn_to_ffn_token_size: int,
        ffn_to_attn_token_size: int,
        ffn_window: int = 0,
        ffn_window_size: int = 0,
        attention_window: int = 0,
        attention_window_size: int = 0,
    ) -> None:
        counts = session_num, micro_batch_num, micro_batch_size, selected_expert_num, expert_num
        slots = attn_to_ffn_token_size, ffn_to_attn_token_size
        windows = ffn_window, ffn_window_size, attention_window, attention_window_size
        self._holder = C.npu.ScheduleContextHolder(schedule_mode, *counts, *slots, *windows)

    def init(self) -> None:
        """Makes the context on the current device, and clears the window's flags."""
        self._holder.init()

    def get_schedule_context_tensor(self) -> torch.Tensor:
        tensor: torch.Tensor = self._holder.context_tensor()
        return tensor

    def stop_schedule(self) -> None:
        """Copies on the current stream, so call it under another stream than that of a waiting scheduler."""
        self._holder.stop_schedule()

    def get_schedule_context_info(self) -> str:
        return str(self._holder.describe())


def create_schedule_context_holder(*args: int, **kwargs: int) -> ScheduleContextHolder:
    """Takes the arguments of ScheduleContextHolder, and calls its init()."""
    holder = ScheduleContextHolder(*args, **kwargs)
    holder.init()
    return holder
