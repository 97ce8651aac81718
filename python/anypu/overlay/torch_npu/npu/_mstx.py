"""Named marks and ranges, which appear in profiles."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch

_open_ranges: dict[int, torch.profiler.record_function] = {}
_range_ids = itertools.count(1)


class mstx:
    """As on a card, bad input warns and never raises."""

    @staticmethod
    def mark(message: str, stream: torch.Stream | None = None, domain: str = "default") -> None:
        mstx.range_end(mstx.range_start(message, stream, domain), domain)

    @staticmethod
    def range_start(message: str, stream: torch.Stream | None = None, domain: str = "default") -> int:
        if not (message and isinstance(message, str) and isinstance(stream, torch.Stream | None)):
            warnings.warn("mstx takes a message that is not empty, and a stream or None.", stacklevel=2)
            return 0
        range_id = next(_range_ids)
        _open_ranges[range_id] = torch.profiler.record_function(message).__enter__()
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if isinstance(range_id, int) and range_id in _open_ranges:
            _open_ranges.pop(range_id).__exit__(None, None, None)
        elif range_id != 0:
            warnings.warn(f"mstx has no open range {range_id!r}.", stacklevel=2)

    @staticmethod
    def mstx_range(
        message: str, stream: torch.Stream | None = None, domain: str = "default"
    ) -> Callable[..., Any]:
        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def ranged(*args: Any, **kwargs: Any) -> Any:
                range_id = mstx.range_start(message, stream, domain)
                try:
                    return function(*args, **kwargs)
                finally:
                    mstx.range_end(range_id, domain)

            return ranged

        return decorate
