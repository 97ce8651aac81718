"""Named marks and ranges, which appear in profiles."""

import functools
import itertools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

_open_ranges: dict[int, torch.profiler.record_function] = {}
_range_ids = itertools.count(1)
_thread = threading.local()


def _pushed_ranges(domain: str) -> list[int]:
    return vars(_thread).setdefault(domain, [])


def _is_domain(domain: object) -> bool:
    if not (is_valid := isinstance(domain, str) and domain != ""):
        warnings.warn("mstx takes a domain's name that is not empty.", stacklevel=3)
    return is_valid


class annotate:
    """A range around a block, or around each call of a function, whose name is then the default."""

    def __init__(
        self, message: str = "", stream: torch.Stream | None = None, domain: str = "default"
    ) -> None:
        self.message, self.stream, self.domain = message, stream, domain
        self._ranges: list[int] = []

    def __enter__(self) -> "annotate":
        self._ranges.append(mstx.range_start(self.message, self.stream, self.domain))
        return self

    def __exit__(self, *_: object) -> None:
        mstx.range_end(self._ranges.pop(), self.domain)

    def __call__(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return mstx.mstx_range(self.message or func.__name__, self.stream, self.domain)(func)


class mstx:
    """As on a card, bad input warns and never raises."""

    annotate = annotate

    @staticmethod
    def mark(message: str, stream: torch.Stream | None = None, domain: str = "default") -> None:
        mstx.range_end(mstx.range_start(message, stream, domain), domain)

    @staticmethod
    def range_start(message: str, stream: torch.Stream | None = None, domain: str = "default") -> int:
        if not (message and isinstance(message, str) and isinstance(stream, torch.Stream | None)):
            warnings.warn("mstx takes a message that is not empty, and a stream or None.", stacklevel=2)
            return 0
        if not _is_domain(domain):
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
    def range_push(message: str, stream: torch.Stream | None = None, domain: str = "default") -> int:
        """Returns the range's depth among this thread's in the domain, from 0, or -1 for bad input."""
        if not (range_id := mstx.range_start(message, stream, domain)):
            return -1
        _pushed_ranges(domain).append(range_id)
        return len(_pushed_ranges(domain)) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """Ends the innermost range and returns its depth, or -1 if there is none."""
        if not (_is_domain(domain) and _pushed_ranges(domain)):
            return -1
        mstx.range_end(_pushed_ranges(domain).pop(), domain)
        return len(_pushed_ranges(domain))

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
