"""Triton-Ascend's `triton.language.extra.cann`."""

from . import extension, libdevice

__all__ = ["extension", "libdevice"]
