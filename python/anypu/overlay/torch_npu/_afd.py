"""The vendor's scheduler of attention and FFN workers. It imports, and raises on use."""

from typing import Any

from .utils._error_code import unsupported


def create_schedule_context_holder(*_: object, **__: object) -> Any:
    raise unsupported("torch_npu._afd", "it passes raw windows of one card's memory to another")


attention_worker_scheduler = attention_worker_scheduler_ = create_schedule_context_holder
ffn_worker_scheduler = ffn_worker_scheduler_ = create_schedule_context_holder
