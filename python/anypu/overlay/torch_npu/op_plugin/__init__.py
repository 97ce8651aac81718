from . import atb  # noqa: F401
