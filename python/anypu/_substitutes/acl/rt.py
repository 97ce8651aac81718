"""The toolkit's runtime calls."""

from anypu._integration.substitutes import counted
from anypu._native import C

_SUCCESS, _INVALID_PARAMETER = 0, 100000
# For each kind of copy, whether its target and its source are on the device.
_SIDES = {0: (False, False), 1: (True, False), 2: (False, True), 3: (True, True)}


@counted("acl::rt.memcpy")
def memcpy(dst: int, dest_max: int, src: int, count: int, kind: int) -> int:
    """Copies at once, whatever the streams are doing. As in the toolkit, it returns an error code."""
    is_valid = kind in _SIDES and 0 <= count <= dest_max
    return (
        _SUCCESS if is_valid and C.npu.copy_raw_bytes(dst, src, count, *_SIDES[kind]) else _INVALID_PARAMETER
    )
