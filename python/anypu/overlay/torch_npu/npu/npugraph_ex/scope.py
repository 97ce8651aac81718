"""Hints for a block of a compiled function. They are checked, and have no effect."""

import contextlib

import torch

__all__ = ["deterministic", "limit_core_num"]


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{name} must be a whole number from 0, not {value!r}")


def limit_core_num(
    op_aicore_num: int, op_vectorcore_num: int, stream: torch.Stream | None = None
) -> contextlib.AbstractContextManager[None]:
    _check_count("op_aicore_num", op_aicore_num)
    _check_count("op_vectorcore_num", op_vectorcore_num)
    return contextlib.nullcontext()


def deterministic(level: int) -> contextlib.AbstractContextManager[None]:
    _check_count("level", level)
    return contextlib.nullcontext()
