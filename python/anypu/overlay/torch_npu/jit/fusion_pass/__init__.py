"""Rewrites of TorchScript graphs."""
