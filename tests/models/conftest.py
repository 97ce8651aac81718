"""Tests that need transformers, some with downloads. `make models` runs them."""

import anypu

anypu.npu.enable(devices=2)
