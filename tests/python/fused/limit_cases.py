"""For each row of the vendor_limits tables, a call that crosses it and a call that comes close.

`check_series()` runs those of the chip that is switched on, which must raise for every level but `slow`.
"""

import pytest
import torch

import torch_npu
from anypu._native import C
from fused import families
from fused.calls import ones
from fused.table import LIMITS as ROWS

CASES = families.merged("CASES")
ELSEWHERE = set(families.joined("ELSEWHERE"))
MISSING = families.joined("MISSING")


def error_of(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)
    return ""


def check_row(row, series):
    key = f"{row['operator'].split()[0]} {row['name']}"
    if key in ELSEWHERE:
        return
    crossing, close = CASES.get(f"{key} {series}", CASES[key])
    # The second round meets the memory of calls that passed.
    for _ in range(2):
        near, error = error_of(close), error_of(crossing)
        if "Its kernel is for the series" in near:
            return
        assert row["limit"] in error and row["instead"] in error and row["source"] in error, (key, error)
        # On a 310P every routing differs.
        assert not near or (near.startswith("--fail-on differs") and series == "310P"), (key, near)
        assert all(word in error for word in (row["error"] or "").split(" ", 1)), (key, error)


def check_series():
    series = C.npu.chip().series
    for row in ROWS:
        if series in (row["series"] or series).split():
            check_row(row, series)
    for call, lacking in MISSING:
        assert ("Its kernel is for the series" in error_of(call)) == (series in lacking), error_of(call)
    with pytest.raises(RuntimeError, match="no argument `self`"):
        torch_npu.npu_swiglu(self=ones(2, 64))
    torch.npu.synchronize()
