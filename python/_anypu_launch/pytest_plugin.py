"""Switches the `npu` device on for a test suite."""
