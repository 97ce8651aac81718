"""What vllm-ascend's sleep mode takes from its compiled module.

That module itself stays unimportable: if it imported, vllm-ascend would call all of its own kernels.
"""

import contextlib
from collections.abc import Callable
from types import ModuleType

from anypu._integration.substitutes import counted
from anypu._native import C
from torch_npu.npu._memory_tools import substitute_allocators

# A segment's device, size and address, and a token of its memory that nothing here needs.
Handle = tuple[int, int, int, int]


class _Allocator:
    """Tells the engine of each segment, as the module's `my_malloc` and `my_free` do."""

    def init_module(self, on_malloc: Callable[[Handle], None], on_free: Callable[[int], Handle]) -> None:
        self._on_malloc, self._on_free = on_malloc, on_free

    @counted("vllm_ascend_C::my_malloc")
    def on_made(self, device: int, size: int, address: int) -> None:
        self._on_malloc((device, size, address, 0))

    def on_returned(self, address: int) -> None:
        # The engine releases a pool's unused segments by itself, and forgets them.
        with contextlib.suppress(KeyError):
            self._on_free(address)


@counted("vllm_ascend_C::python_create_and_map")
def _create_and_map(device: int, _size: int, address: int, _token: int) -> None:
    C.npu.set_asleep(device, address, False)


@counted("vllm_ascend_C::python_unmap_and_release")
def _unmap_and_release(device: int, _size: int, address: int, _token: int) -> None:
    C.npu.set_asleep(device, address, True)


def supply(consumer: ModuleType) -> None:
    if getattr(consumer, "camem_available", True):
        return
    allocator = substitute_allocators[__file__, "my_malloc", "my_free"] = _Allocator()
    vars(consumer).update(
        init_module=allocator.init_module,
        python_create_and_map=_create_and_map,
        python_unmap_and_release=_unmap_and_release,
        lib_name=__file__,
        camem_available=True,
    )
