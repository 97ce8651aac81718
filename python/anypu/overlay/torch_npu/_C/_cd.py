"""The vendor's dtype codes as an enumeration."""

import enum

from .. import _dtypes

_CODES = {name: code for name, code in vars(_dtypes).items() if not name.startswith("_")}
DType = enum.IntEnum("DType", _CODES)  # type: ignore[misc]
