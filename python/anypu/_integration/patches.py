"""Every change to PyTorch that no extension point allows. They apply only once the device is switched on."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from .hooks import when_imported


class Patch(NamedTuple):
    module: str
    reason: str
    apply: Callable[[ModuleType], None]


def _allow_on_lazy_parameters(parameter: ModuleType) -> None:
    import torch

    parameter.UninitializedTensorMixin._allowed_methods.append(torch.Tensor.npu)  # type: ignore[attr-defined]


def _name_device_for_dlpack(tensor_module: ModuleType) -> None:
    from torch.utils.dlpack import DLDeviceType

    original = tensor_module.Tensor.__dlpack_device__

    def dlpack_device(self: Any) -> tuple[DLDeviceType, int]:
        return (DLDeviceType.kDLExtDev, self.device.index) if self.device.type == "npu" else original(self)

    tensor_module.Tensor.__dlpack_device__ = dlpack_device


def _replace_sharded_scaler(scaler_module: ModuleType) -> None:
    ours = importlib.import_module("torch_npu.npu.amp.sharded_grad_scaler")
    vars(scaler_module)["ShardedGradScaler"] = ours.ShardedGradScaler


def _print_without_float64(printing: ModuleType) -> None:
    widen = printing.tensor_totype
    vars(printing)["tensor_totype"] = lambda tensor: widen(tensor.cpu() if tensor.is_npu else tensor)


def _schedule_like_the_cpu(scheduler: ModuleType) -> None:
    from anypu._native import C

    if not C.npu.memory_is_on_host():
        return
    is_cpu = scheduler.BaseSchedulerNode.is_cpu
    scheduler.BaseSchedulerNode.is_cpu = lambda node: (
        is_cpu(node) or getattr(node.get_device(), "type", "") == "npu"
    )


def _add_vendor_aliases(torch: ModuleType) -> None:
    importlib.import_module("torch_npu._aliases").add_to(torch)


def _keep_encoders_dense(transformer: ModuleType) -> None:
    original = transformer.TransformerEncoder.__init__

    @functools.wraps(original)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.use_nested_tensor = False

    transformer.TransformerEncoder.__init__ = initialize


def _pickle_as_handles(reductions: ModuleType) -> None:
    ours = importlib.import_module("torch_npu.multiprocessing.reductions")
    ours._register(reductions)


def _refuse_shared_modules(module: ModuleType) -> None:
    from anypu._native import C

    original = module.Module.share_memory

    @functools.wraps(original)
    def share_memory(self: Any) -> Any:
        if C.npu.has_vendor_limits() and any(weight.device.type == "npu" for weight in self.parameters()):
            reason = (
                "Module.share_memory is not supported on npu. A module can be sent to a process without it"
            )
            raise RuntimeError(reason + C.npu.error_line(0, 7))
        return original(self)

    module.Module.share_memory = share_memory


def _limit_gather(dist: ModuleType) -> None:
    ours = importlib.import_module("torch_npu.distributed.distributed_c10d")
    for name in ("gather", "gather_object"):
        setattr(dist, name, ours._with_gather_limits(getattr(dist, name)))


def _differentiate_all_gather(functional: ModuleType) -> None:
    original = functional._AllGatherBase.backward

    def backward(ctx: Any, gradient: Any) -> Any:
        if gradient.device.type != "npu":
            return original(ctx, gradient)
        dist = functional.dist
        rows = gradient.new_empty(len(gradient) // dist.get_world_size(ctx.group), *gradient.shape[1:])
        dist.reduce_scatter(rows, list(gradient.contiguous().split(len(rows))), group=ctx.group)
        return None, rows, None

    functional._AllGatherBase.backward = staticmethod(backward)


def _scatter_to_one_device(comm: ModuleType) -> None:
    from anypu._native import C

    def scatter(tensor: Any, devices: Any, *_: Any, **__: Any) -> tuple[Any]:
        if len(devices) > 1:
            reason = "DataParallel over several npu devices is not supported. Use DistributedDataParallel"
            raise RuntimeError(reason + C.npu.error_line(0, 7))
        return (tensor.npu(devices[0]),)

    vars(comm)["scatter"] = scatter


PATCHES = [
    Patch(
        "torch.nn.parallel.comm",
        "DataParallel moves its inputs with a function that only CUDA builds have, even for one device.",
        _scatter_to_one_device,
    ),
    Patch(
        "torch.nn.modules.transformer",
        "In inference, TransformerEncoder turns padded batches into nested tensors, which npu lacks.",
        _keep_encoders_dense,
    ),
    Patch(
        "torch",
        "The vendor adds deprecated names to torch and torch.nn, which programs probe and call.",
        _add_vendor_aliases,
    ),
    Patch(
        "torch._tensor_str",
        "Printing casts to float64, which a card's rules would turn into float32 and a warning.",
        _print_without_float64,
    ),
    Patch(
        "torch._inductor.scheduler",
        "Inductor takes any other device than the CPU for a GPU, and reorders loops that C++ kernels cannot.",
        _schedule_like_the_cpu,
    ),
    Patch(
        "torch.multiprocessing.reductions",
        "reduce_tensor shares the memory of CUDA tensors, and takes any other device's for the CPU's.",
        _pickle_as_handles,
    ),
    Patch(
        "torch.nn.modules.module",
        "The vendor refuses share_memory() for a module on npu, where PyTorch does nothing.",
        _refuse_shared_modules,
    ),
    Patch(
        "torch.distributed",
        "The vendor replaces gather and gather_object with versions that have no group_dst, and warn.",
        _limit_gather,
    ),
    Patch(
        "torch.distributed.nn.functional",
        "The backward of _all_gather_base refuses every back end that is not on a fixed list.",
        _differentiate_all_gather,
    ),
    Patch(
        "torch._tensor",
        "__dlpack_device__ knows an out-of-tree device only by the name that it has before it is renamed.",
        _name_device_for_dlpack,
    ),
    Patch(
        "torch.distributed.fsdp.sharded_grad_scaler",
        "The vendor replaces this class, so programs make it without a device, which would mean CUDA.",
        _replace_sharded_scaler,
    ),
    Patch(
        "torch.nn.parameter",
        "Lazy parameters refuse every method that is not on a fixed list, which names cuda() but not npu().",
        _allow_on_lazy_parameters,
    ),
]


def apply_patches(patches: list[Patch]) -> None:
    for patch in patches:
        when_imported(patch.module, patch.apply)
