"""Switches of a card's compiler and arithmetic. They are checked and stored; HF32 on a GPU sets TF32."""

import contextlib
import difflib
import enum
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from anypu._native import C

from ..utils._error_code import ErrCode, pta_error
from ._device import starts_a_card
from ._settings import note_bad_setting

_options: dict[str, str] = {}
_OPTION_CHOICES = {
    "ACL_PRECISION_MODE": ["allow_fp32_to_fp16", "must_keep_origin_dtype"],
    "ACL_OP_SELECT_IMPL_MODE": ["high_performance", "high_precision"],
    "ACL_AICORE_NUM": [str(count) for count in range(1, 33)],
    "ACL_OP_DEBUG_LEVEL": [str(level) for level in range(5)],
    "ACL_OP_COMPILER_CACHE_MODE": ["disable", "enable", "force"],
}
_OPTION_NAMES = {
    *_OPTION_CHOICES,
    *("ACL_DEBUG_DIR", "ACL_OPTYPELIST_FOR_IMPLMODE", "ACL_OP_COMPILER_CACHE_DIR", "ACL_OP_DEBUG_OPTION"),
    *("ALLOW_CONV_HF32", "ALLOW_INTERNAL_FORMAT", "ALLOW_MATMUL_HF32", "CUBE_MATH_TYPE", "MM_BMM_ND_ENABLE"),
    *("FORCE_ACLNN_OP_LIST", "NPU_FUZZY_COMPILE_BLACKLIST", "OP_HOOK_ENABLE", "STRONG_CONSISTENCY"),
    *("TORCH_NPU_USE_COMPATIBLE_IMPL", "autotune", "autotunegraphdumppath", "bmmv2_enable"),
    *("jitCompile", "jitCompileInit", "mdldumpconfigpath", "mdldumpswitch"),
}


def get_option(name: str) -> bytes | None:
    return _options[name].encode() if name in _options else None


def set_option(option: Mapping[str, object]) -> None:
    if not isinstance(option, dict):
        raise TypeError(f"set_option takes a dict, not {type(option).__name__}" + pta_error(ErrCode.TYPE))
    texts = {name: str(value) for name, value in option.items()}
    for name, text in texts.items():
        if text not in _OPTION_CHOICES.get(name, [text]):
            message = f"value of {name} should be in {_OPTION_CHOICES[name]} but got {text}"
            raise ValueError(message + pta_error(ErrCode.VALUE))
        if name not in _OPTION_NAMES:
            close = difflib.get_close_matches(str(name), _OPTION_NAMES, 1)
            note_bad_setting(
                "torch.npu.set_option",
                f"invalid npu option name:{name}",
                "csrc/core/npu/register/OptionRegister.cpp",
                f"Perhaps it is {close[0]}." if close else "Leave it out.",
            )
    _options.update(texts)
    C.npu.set_compiles_online(not is_jit_compile_false())
    if "ALLOW_INTERNAL_FORMAT" in texts:
        C.npu.allow_internal_format(texts["ALLOW_INTERNAL_FORMAT"] != "disable")
    for name, owner in (("ALLOW_MATMUL_HF32", "matmul"), ("ALLOW_CONV_HF32", "conv")):
        if name in texts:
            C.npu.allow_hf32(owner, texts[name] == "enable")


def _set_switch(name: str, on: bool) -> None:
    _options[name] = "enable" if on else "disable"


def _switch(name: str, default: bool) -> bool:
    return _options[name] == "enable" if name in _options else default


def set_compile_mode(jit_compile: bool = False) -> None:
    if jit_compile and not C.npu.chip().can_compile_online:
        warnings.warn(f"{C.npu.chip().name} supports only jit_compile=False.", stacklevel=2)
        jit_compile = False
    _set_switch("jitCompile", jit_compile)
    C.npu.set_compiles_online(bool(jit_compile))


def is_jit_compile_false() -> bool:
    starts_a_card("torch.npu.is_jit_compile_false")
    return not _switch("jitCompile", C.npu.chip().compiles_online_by_default)


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    _set_switch("MM_BMM_ND_ENABLE", is_nd)


def get_mm_bmm_format_nd() -> bool:
    return _switch("MM_BMM_ND_ENABLE", True)


def use_compatible_impl(is_enable: bool) -> None:
    C.npu.use_compatible_impl(bool(is_enable))


def are_compatible_impl_enabled() -> bool:
    return C.npu.uses_compatible_impl()


def set_op_timeout_ms(timeout: int) -> None:
    if not 0 <= int(timeout) < 2**32:
        words = "can't convert negative value to unsigned int" if timeout < 0 else "Overflow when unpacking"
        instead = f"Pass milliseconds from 0 to {2**32 - 1}."
        note_bad_setting("torch.npu.set_op_timeout_ms", words, "csrc/npu/Module.cpp", instead)
    _options["OP_TIMEOUT_MS"] = str(int(timeout))


def set_deterministic_level(level: int) -> None:
    """Levels 1 and 2 turn `torch.use_deterministic_algorithms` on, and 0 turns it off."""
    if level not in (0, 1, 2):
        raise ValueError(
            f"The deterministic level must be 0, 1 or 2, not {level!r}" + pta_error(ErrCode.VALUE)
        )
    if torch.are_deterministic_algorithms_enabled() != (level >= 1):
        warnings.warn(
            "set_deterministic_level also changes torch.use_deterministic_algorithms.", stacklevel=2
        )
    torch.use_deterministic_algorithms(level >= 1)


class CubeMathType(enum.IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    FORCE_GRP_ACC_FOR_FP32 = 4
    USE_FP32_ADD = 4


class _Flags:
    """As on a card, a name that does not exist reads as None and ignores writes. Frameworks rely on that."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(type(self), name):
            super().__setattr__(name, value)


def _hf32_flag(owner: str) -> Any:
    return property(lambda _: C.npu.allows_hf32(owner), lambda _, on: C.npu.allow_hf32(owner, bool(on)))


class _MatmulFlags(_Flags):
    allow_hf32 = _hf32_flag("matmul")
    cube_math_type: CubeMathType | None = None

    def __setattr__(self, name: str, value: object) -> None:
        if name == "cube_math_type" and not isinstance(value, CubeMathType):
            raise TypeError(f"cube_math_type must be a CubeMathType, not {value!r}" + pta_error(ErrCode.TYPE))
        super().__setattr__(name, value)


class _ConvFlags(_Flags):
    allow_hf32 = _hf32_flag("conv")

    @contextlib.contextmanager
    def flags(self, allow_hf32: bool = True) -> Iterator[None]:
        outer, self.allow_hf32 = self.allow_hf32, allow_hf32
        try:
            yield
        finally:
            self.allow_hf32 = outer

    def version(self) -> None:
        warnings.warn("aclnn has no version.", stacklevel=2)


class _Config:
    """As on a card, its one switch can be written but not read."""

    def __setattr__(self, name: str, value: bool) -> None:
        if name == "allow_internal_format":
            C.npu.allow_internal_format(bool(value))


matmul = _MatmulFlags()
conv = _ConvFlags()
config = _Config()
