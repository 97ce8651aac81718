"""The changes to PyTorch that no extension point allows. They apply only once the device is switched on.

Those to the compilers are in compiler_patches.py, those for a GPU in gpu_patches.py, and those for
old releases in old_release_patches.py.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

from . import vendor_ops
from .extensions import explain_missing_toolkit
from .flex_attention import FLEX_ATTENTION_PATCHES
from .kernel_flags import FLAG_PATCHES
from .patching import Patch


def _allow_on_lazy_parameters(parameter: ModuleType) -> None:
    import torch

    parameter.UninitializedTensorMixin._allowed_methods.append(torch.Tensor.npu)  # type: ignore[attr-defined]


def _name_device_for_dlpack(tensor_module: ModuleType) -> None:
    from torch.utils.dlpack import DLDeviceType

    original = tensor_module.Tensor.__dlpack_device__

    def dlpack_device(self: Any) -> tuple[DLDeviceType, int]:
        return (DLDeviceType.kDLExtDev, self.device.index) if self.device.type == "npu" else original(self)

    tensor_module.Tensor.__dlpack_device__ = dlpack_device


def _replace_sharded_scaler(_: ModuleType) -> None:
    # It puts itself in place, since it may be the module whose import has led here.
    importlib.import_module("torch_npu.npu.amp.sharded_grad_scaler")


def _print_without_float64(printing: ModuleType) -> None:
    widen = printing.tensor_totype
    vars(printing)["tensor_totype"] = lambda tensor: widen(tensor.cpu() if tensor.is_npu else tensor)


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


_DEVICE_COPIES = [
    "_broadcast",
    "_broadcast_out",
    "_broadcast_coalesced",
    "_scatter",
    "_scatter_out",
    "_gather",
    "_gather_out",
]


def _copy_between_devices(native: ModuleType) -> None:
    from anypu._native import C

    vars(native).update({name: getattr(C.data_parallel, name) for name in _DEVICE_COPIES})


def _copy_formats(storage: ModuleType) -> None:
    from anypu._native import C

    original = storage.UntypedStorage.clone

    @functools.wraps(original)
    def clone(self: Any) -> Any:
        copy = original(self)
        if self.device.type == "npu":
            C.npu.copy_format(self, copy)
        return copy

    storage.UntypedStorage.clone = clone


def _watch_old_file_format(serialization: ModuleType) -> None:
    importlib.import_module("anypu._integration.old_file_format").watch(serialization)


def _add_toolkit_version(version: ModuleType) -> None:
    vars(version)["cann"] = importlib.import_module("torch_npu.version").cann


def _add_hccl_functions(dist: ModuleType) -> None:
    ours = importlib.import_module("torch_npu.distributed.distributed_c10d")
    vars(dist).update(
        is_hccl_available=ours.is_hccl_available, reinit_process_group=ours.reinit_process_group
    )


def _register_rpc_backend(rpc: ModuleType) -> None:
    importlib.import_module("torch_npu.distributed.rpc.backend_registry")._register(rpc)


def _finish_profiles(profiler: ModuleType) -> None:
    from torch_npu import npu

    original = profiler.profile.__exit__

    @functools.wraps(original)
    def stop(self: Any, *details: Any) -> Any:
        if self.use_device == "npu" and self.enabled:
            try:
                for index in range(npu.device_count()):
                    npu.synchronize(index)
            except BaseException:
                self.use_device = None  # It then does not wait for the device again.
                original(self, *details)
                self.use_device = "npu"
                raise
        return original(self, *details)

    profiler.profile.__exit__ = stop


def _swap_bytes_on_the_stream(storage: ModuleType) -> None:
    import torch

    original = storage._StorageBase.byteswap

    @functools.wraps(original)
    def byteswap(self: Any, dtype: torch.dtype) -> None:
        if self.device.type != "npu":
            return original(self, dtype)
        numbers = (
            torch.empty(0, dtype=torch.uint8, device=self.device)
            .set_(self)
            .view(-1, dtype.to_real().itemsize)
        )
        numbers.copy_(numbers.flip(1))
        return None

    storage._StorageBase.byteswap = byteswap


def _start_before_workers(loading: ModuleType) -> None:
    from anypu._native import C

    original = loading._MultiProcessingDataLoaderIter.__init__

    @functools.wraps(original)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        C.npu.note_starting_call("a DataLoader with workers")
        original(self, *args, **kwargs)

    loading._MultiProcessingDataLoaderIter.__init__ = initialize


PATCHES = [
    *FLAG_PATCHES,
    *FLEX_ATTENTION_PATCHES,
    Patch(
        "torch.utils.data.dataloader",
        "_MultiProcessingDataLoaderIter.__init__",
        "The vendor starts the card before it forks workers, so they can never use it.",
        _start_before_workers,
    ),
    Patch(
        "torch.storage",
        "_StorageBase.byteswap",
        "It swaps any device's bytes on the host, ahead of the work that is queued.",
        _swap_bytes_on_the_stream,
    ),
    Patch(
        "torch._ops",
        "OpOverload.__call__ OpOverloadPacket.__call__",
        "A schema has one name for an argument, and anypu has released other names than the vendor's.",
        vendor_ops.accept_old_names,
    ),
    Patch(
        "torch.library",
        "Library.define",
        "A program that defines one of the vendor's operators would fail once anypu has that name too.",
        vendor_ops.yield_to_the_program,
    ),
    Patch(
        "torch.storage",
        "UntypedStorage.clone",
        "A deep copy of a tensor keeps its format on a card, and PyTorch copies only the bytes.",
        _copy_formats,
    ),
    Patch(
        "torch.serialization",
        "_legacy_save location_tag",
        "A card cannot write its tensors in the old file format, and no hook learns of the format.",
        _watch_old_file_format,
    ),
    Patch(
        "torch.version",
        "+cann",
        "The vendor adds its toolkit's version, which frameworks read.",
        _add_toolkit_version,
    ),
    Patch(
        "torch.distributed",
        "+is_hccl_available +reinit_process_group",
        "The vendor adds two functions to torch.distributed.",
        _add_hccl_functions,
    ),
    Patch(
        "torch.distributed.rpc",
        "+BackendType",
        "Registering an RPC back end makes a new enumeration, and the package keeps the old one.",
        _register_rpc_backend,
    ),
    Patch(
        "torch.autograd.profiler",
        "profile.__exit__",
        "A profile waits for the current device only. If that raises, it stays on, and the exit crashes.",
        _finish_profiles,
    ),
    Patch(
        "torch._C",
        " ".join(f"+{name}" for name in _DEVICE_COPIES),
        "DataParallel copies between devices with functions that only CUDA builds have.",
        _copy_between_devices,
    ),
    Patch(
        "torch.nn.modules.transformer",
        "TransformerEncoder.__init__",
        "In inference, TransformerEncoder turns padded batches into nested tensors, which npu only holds.",
        _keep_encoders_dense,
    ),
    Patch(
        "torch",
        "+npu_* +nn.DropoutWithByteMask +nn.functional.dropout_with_byte_mask "
        "+compiler.npugraph_mark_step_begin",
        "The vendor adds deprecated names to torch and torch.nn, which programs probe and call.",
        _add_vendor_aliases,
    ),
    Patch(
        "torch._tensor_str",
        "tensor_totype",
        "Printing casts to float64, which a card's rules would turn into float32 and a warning.",
        _print_without_float64,
    ),
    Patch(
        "torch.multiprocessing.reductions",
        "reduce_tensor reduce_storage",
        "reduce_tensor shares the memory of CUDA tensors, and takes any other device's for the CPU's.",
        _pickle_as_handles,
    ),
    Patch(
        "torch.distributed",
        "gather gather_object",
        "The vendor replaces gather and gather_object with versions that have no group_dst, and warn.",
        _limit_gather,
    ),
    Patch(
        "torch.distributed.nn.functional",
        "_AllGatherBase.backward",
        "The backward of _all_gather_base refuses every back end that is not on a fixed list.",
        _differentiate_all_gather,
    ),
    Patch(
        "torch._tensor",
        "Tensor.__dlpack_device__",
        "__dlpack_device__ knows an out-of-tree device only by the name that it has before it is renamed.",
        _name_device_for_dlpack,
    ),
    Patch(
        "torch.distributed.fsdp.sharded_grad_scaler",
        "ShardedGradScaler",
        "The vendor replaces this class, so programs make it without a device, which would mean CUDA.",
        _replace_sharded_scaler,
    ),
    Patch(
        "torch.nn.parameter",
        "UninitializedTensorMixin._allowed_methods",
        "Lazy parameters refuse every method that is not on a fixed list, which names cuda() but not npu().",
        _allow_on_lazy_parameters,
    ),
    Patch(
        "torch.utils.cpp_extension",
        "_run_ninja_build",
        "An extension that needs the toolkit's headers would fail in a page of the compiler's output.",
        explain_missing_toolkit,
    ),
]
