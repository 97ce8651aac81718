"""The vendor's dtype constants: plain integers, 256 above the toolkit's codes."""

from anypu._native import C as _native

globals().update(_native.vendor_ops.dtype_codes())
