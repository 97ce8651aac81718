from .._startup import CANN_VERSION

__all__ = ["get_cann_version"]


def get_cann_version(module: str = "CANN") -> str:
    """The toolkit version whose interface anypu follows. It is the same for every module."""
    return CANN_VERSION
