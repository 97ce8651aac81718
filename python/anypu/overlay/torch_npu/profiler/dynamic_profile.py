"""Profiling that a running job is told to start, through a file or a daemon of the card's toolkit."""

from ..utils._error_code import unsupported

__all__ = ["init", "start", "step"]

_REASON = "nothing watches for a change of its configuration; use torch_npu.profiler.profile"


def init(path: str) -> None:
    raise unsupported("dynamic_profile.init", _REASON)


def start(config_path: str | None = None) -> None:
    raise unsupported("dynamic_profile.start", _REASON)


def step() -> None:
    """As on a card, it does nothing before `init`."""
