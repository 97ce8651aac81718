"""What a device says about itself. The figures come from the chip table."""

import os
import re
import uuid
import warnings
from dataclasses import dataclass

from anypu._native import C

from ._device import DeviceLike, existing_index, starts_a_card


@dataclass(frozen=True, repr=False)
class _NPUDeviceProperties:
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    multi_processor_count: int
    L2_cache_size: int
    uuid: uuid.UUID
    # CUDA's fields, which a card leaves empty.
    major: None = None
    minor: None = None
    is_multi_gpu_board: None = None
    is_integrated: None = None
    warp_size: None = None
    max_threads_per_multi_processor: None = None
    regs_per_multiprocessor: None = None
    gcnArchName: None = None

    def __repr__(self) -> str:
        return (
            f"_NPUDeviceProperties(name='{self.name}', total_memory={self.total_memory >> 20}MB, "
            f"cube_core_num={self.cube_core_num}, vector_core_num={self.vector_core_num}, "
            f"uuid={self.uuid}, L2_cache_size={self.L2_cache_size >> 20}MB)"
        )


def get_device_properties(device_name: DeviceLike = None) -> _NPUDeviceProperties:
    index = existing_index(device_name)
    starts_a_card("torch.npu.get_device_properties")
    # The identity follows the card, not its number among the visible ones.
    visible = re.findall(r"\d+", os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))
    card = int(visible[index]) if index < len(visible) else index
    chip = C.npu.chip()
    return _NPUDeviceProperties(
        name=chip.name,
        total_memory=C.npu.capacity(),
        cube_core_num=chip.cube_cores,
        vector_core_num=chip.vector_cores,
        multi_processor_count=chip.vector_cores,
        L2_cache_size=chip.l2_cache,
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, f"anypu:{os.uname().nodename}:{card}"),
    )


def get_device_name(device_name: DeviceLike = None) -> str:
    existing_index(device_name)
    if device_name is None:
        starts_a_card("torch.npu.get_device_name")
    return C.npu.chip().name


def get_device_capability(device: DeviceLike = None) -> tuple[int, int] | None:
    """None, as on a card, unless TORCH_NPU_DEVICE_CAPABILITY gives a "major.minor". `device` is unused."""
    given = re.fullmatch(r"\s*(\d+)\.(\d+)\s*", os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", ""))
    if given:
        return int(given[1]), int(given[2])
    warnings.warn(
        'An npu has no capability. Set TORCH_NPU_DEVICE_CAPABILITY="8.0" to claim one.', stacklevel=2
    )
    return None


def get_soc_version() -> int:
    starts_a_card("torch.npu.get_soc_version")
    return C.npu.chip().soc_version


def is_bf16_supported(including_emulation: bool = False) -> bool:
    starts_a_card("torch.npu.is_bf16_supported")
    return C.npu.chip().has_bfloat16


def can_device_access_peer(device_id: DeviceLike, peer_device_id: DeviceLike) -> bool:
    return existing_index(device_id) != existing_index(peer_device_id, "Invalid peer device id")


def current_blas_handle() -> None:
    warnings.warn("An npu has no BLAS handle.", stacklevel=2)
