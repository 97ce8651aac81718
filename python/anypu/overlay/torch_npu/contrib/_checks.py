import warnings

from ..utils._error_code import ErrCode, ops_error


def require(
    holds: object, message: str, code: ErrCode = ErrCode.VALUE, error: type[Exception] = ValueError
) -> None:
    if not holds:
        raise error(message + ops_error(code))


def warn_deprecated(name: str, instead: str) -> None:
    warnings.warn(f"torch_npu.contrib.{name} is deprecated; use {instead}.", FutureWarning, stacklevel=3)
