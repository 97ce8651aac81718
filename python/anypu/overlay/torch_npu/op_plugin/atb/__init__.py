from . import _atb_ops  # noqa: F401
