"""The numbered line that closes the vendor's error messages."""

from enum import Enum

from anypu._native import C


class ErrCode(Enum):
    SUCCESS = 0
    PARAM = 1
    TYPE = 2
    VALUE = 3
    PTR = 4
    INTERNAL = 5
    MEMORY = 6
    NOT_SUPPORT = 7
    NOT_FOUND = 8
    UNAVAIL = 9
    SYSCALL = 10
    TIMEOUT = 11
    PERMISSION = 12
    ACL = 100
    HCCL = 200
    GE = 300
    EXCEPT = 999

    @property
    def code(self) -> int:
        return self.value

    @property
    def msg(self) -> str:
        return C.npu.error_label(self.value)


def pta_error(error: ErrCode) -> str:
    return C.npu.error_line(0, error.code)


def ops_error(error: ErrCode) -> str:
    return C.npu.error_line(1, error.code)


def dist_error(error: ErrCode) -> str:
    return C.npu.error_line(2, error.code)


def graph_error(error: ErrCode) -> str:
    return C.npu.error_line(3, error.code)


def prof_error(error: ErrCode) -> str:
    return C.npu.error_line(4, error.code)


def unsupported(what: str, why: str) -> RuntimeError:
    """The error for something that has no meaning without a card."""
    return RuntimeError(f"{what} is not supported by anypu: {why}" + pta_error(ErrCode.NOT_SUPPORT))
