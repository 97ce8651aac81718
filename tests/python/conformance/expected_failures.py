"""Entries of PyTorch's databases that do not pass, each with its reason. One that passes fails the run."""

# (entry, dtype or "errors", or "*" for all of them): reason
EXPECTED_FAILURES = {}
