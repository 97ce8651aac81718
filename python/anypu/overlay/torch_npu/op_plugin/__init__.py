"""Where the vendor registers its operators. Here they are registered already."""

from . import atb  # noqa: F401
