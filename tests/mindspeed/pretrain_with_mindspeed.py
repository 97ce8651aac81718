"""Runs one of Megatron's scripts after the one import that MindSpeed asks its users to add."""

import runpy
import sys

import mindspeed.megatron_adaptor  # noqa: F401

del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
