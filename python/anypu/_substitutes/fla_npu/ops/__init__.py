"""The operators of `fla_npu`."""
