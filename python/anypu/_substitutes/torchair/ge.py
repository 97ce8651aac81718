"""The types that converters for the graph engine are annotated with. No converter runs here."""

import enum

from anypu._integration.substitutes import absent

__all__ = ["DataType", "Tensor", "TensorSpec", "custom_op"]

_WHY = "it builds a graph for the card's compiler"


class Tensor:
    __init__ = absent("torchair.ge.Tensor", _WHY)


class TensorSpec:
    __init__ = absent("torchair.ge.TensorSpec", _WHY)


class DataType(enum.IntEnum):
    DT_FLOAT = 0
    DT_FLOAT16 = 1
    DT_INT8 = 2
    DT_INT32 = 3
    DT_UINT8 = 4
    DT_INT16 = 6
    DT_INT64 = 9
    DT_DOUBLE = 11
    DT_BOOL = 12
    DT_BF16 = 27


custom_op = absent("torchair.ge.custom_op", _WHY)
