"""anypu's substitute for the toolkit's `acl` package."""

from . import rt

__all__ = ["rt"]
