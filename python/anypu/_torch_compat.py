"""Differences between PyTorch's releases, in Python. Those in C++ are in src/torch_compat."""

import functools
from collections.abc import Callable
from typing import Any

import torch

Release = tuple[int, int]
_major, _minor = torch.__version__.split(".")[:2]
RELEASE: Release = (int(_major), int(_minor))

HAS_PRECISION_SWITCHES = RELEASE >= (2, 9)
# The method of Inductor's wrapper that writes the call of a kernel.
KERNEL_CALL_WRITER = "_generate_kernel_call_helper" if RELEASE >= (2, 8) else "generate_kernel_call"


@functools.cache
def _fragment_of(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")


def register_fake_over_meta(name: str, rule: Callable[..., Any]) -> None:
    """Gives fake tensors a rule for an operator that has a Meta kernel already."""
    # Not through register_fake, which searches every loaded module for its caller, and so slows the import.
    holder: Any = torch._library.simple_registry.singleton.find(name).fake_impl
    if RELEASE >= (2, 8):
        holder.register(rule, __file__, _fragment_of(name.partition("::")[0]), allow_override=True)
    else:
        holder.kernel = torch._library.utils.Kernel(rule, __file__)


def register_inductor_backend(
    device: str, scheduling: Any, wrapper: Any, run_pass: Callable[..., None], cache_key: Callable[[], str]
) -> None:
    """Before 2.8 a device has no pass, and patches stand in for it."""
    from torch._inductor import custom_graph_pass
    from torch._inductor.codegen.common import register_backend_for_device

    if RELEASE < (2, 8):
        return register_backend_for_device(device, scheduling, wrapper)

    class DevicePass(custom_graph_pass.CustomGraphModulePass):
        def __call__(self, gm: torch.fx.GraphModule) -> None:
            run_pass(gm)

        def uuid(self) -> str:
            return cache_key()

    return register_backend_for_device(device, scheduling, wrapper, device_custom_pass=DevicePass())


def children_of(tuple_strategy: Any) -> list[Any]:
    return list(tuple_strategy.children if RELEASE >= (2, 9) else tuple_strategy.childs)


def expand_to_mesh(call: Any, tensors: list[Any], choices: list[Any], results: int) -> Any:
    """DTensor's strategies from the choices on one dimension of a mesh. `tensors` are all of the call's."""
    from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

    if RELEASE < (2, 12):
        # It would overlook the tensors in lists and in keyword arguments.
        call = type(call)(call.op, tuple(tensors), {})
    return expand_to_full_mesh_op_strategy(call.get_mesh_from_args(), call, choices, input_index=results)


def check_dtensor_can_return(name: str, results: list[Any]) -> None:
    if not results and RELEASE < (2, 11):
        raise NotImplementedError(f"{name} on DTensors needs PyTorch 2.11 or newer")
