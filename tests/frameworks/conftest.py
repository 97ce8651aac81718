"""Unmodified frameworks on npu, at pinned versions. `make frameworks` runs them."""

import anypu

anypu.npu.enable(devices=2)
