"""The vendor's detection of silent corruption. `NPU_ASD_CONFIG` switches it on."""

from . import checksum  # noqa: F401
