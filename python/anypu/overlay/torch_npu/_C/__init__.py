"""The names that programs take from the vendor's extension module."""

from . import _cd as _cd
from . import _distributed_c10d as _distributed_c10d
