"""What vllm-ascend's sleep mode takes from its compiled module.

That module itself stays unimportable: if it imported, vllm-ascend would call all of its own kernels.
"""

from types import ModuleType

from anypu._integration.substitutes import absent


def supply(allocator: ModuleType) -> None:
    if getattr(allocator, "camem_available", True):
        return
    for name in ("init_module", "python_create_and_map", "python_unmap_and_release"):
        setattr(allocator, name, absent(f"vllm_ascend_C.{name}", "it needs the vendor's toolkit."))
