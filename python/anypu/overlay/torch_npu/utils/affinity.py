"""Binding the threads that feed a card to the host's cores. It is checked and stored, and binds nothing."""

import threading
from typing import Any

from ._error_code import ErrCode, pta_error

_thread = threading.local()


def set_thread_affinity(core_range: list[int] | list[list[int]] | None = None) -> None:
    """Takes the first and last core of a range, a list of such pairs, or None for the device's own cores."""
    is_nested = isinstance(core_range, list) and any(isinstance(each, list) for each in core_range)
    ranges: Any = [] if core_range is None else core_range if is_nested else [core_range]
    for pair in ranges:
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError(f"Invalid core range: {core_range} holds no pairs" + pta_error(ErrCode.PARAM))
        if not (all(isinstance(core, int) for core in pair) and 0 <= pair[0] <= pair[1]):
            raise ValueError(f"Invalid core range values: {pair} must rise from 0" + pta_error(ErrCode.VALUE))
    _thread.ranges = ranges


def reset_thread_affinity() -> None:
    _thread.ranges = None
