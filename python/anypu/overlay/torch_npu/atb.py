"""The newer operators of `torch.ops.atb`, from the vendor's Ascend Transformer Boost library."""

from typing import Any as _Any

from . import _operators


def __getattr__(name: str) -> _Any:
    return _operators.find_in(__name__, name, ["atb"] if _operators.is_in_atb_module(name) else [])
