"""The vendor's dtype codes as an enumeration."""

import enum

from .. import _dtypes

DType = enum.IntEnum(
    "DType", {name: code for name, code in vars(_dtypes).items() if not name.startswith("_")}
)  # type: ignore[misc]
