from typing import Any

from .fusion_pass.fast_gelu import fast_gelu_pass

__all__ = ["optimize"]


def optimize(jit_mod: Any) -> None:
    """Puts the vendor's operators into a scripted or traced function or module, before its first call."""
    fast_gelu_pass(jit_mod)
