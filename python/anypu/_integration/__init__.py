"""Joins the `npu` device to PyTorch's Python half. Nothing here acts before the device is switched on."""
