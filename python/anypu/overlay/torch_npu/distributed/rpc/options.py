"""The options of the `NPU_TENSORPIPE` back end."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.rpc import TensorPipeRpcBackendOptions

DeviceType = int | str | torch.device


def _to_device(name: DeviceType) -> torch.device:
    device = torch.device("npu", name) if isinstance(name, int) else torch.device(name)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "npu" or device.index is None:
        raise ValueError(f"Expected the CPU or an npu device with an index, but got {device}")
    return device


class NPUTensorPipeRpcBackendOptions(TensorPipeRpcBackendOptions):
    """TensorPipe's options, with npu devices in the place of CUDA's."""

    def __init__(
        self,
        *,
        device_maps: Mapping[str, Mapping[Any, DeviceType]] | None = None,
        devices: Sequence[DeviceType] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        for worker, device_map in (device_maps or {}).items():
            self.set_device_map(worker, device_map)
        self.set_devices(devices or [])

    def set_device_map(self, to: str, device_map: Mapping[Any, DeviceType]) -> None:
        """Adds pairs of a device here and one of worker `to`. Results come back the other way."""
        pairs = {(_to_device(ours), _to_device(theirs)) for ours, theirs in device_map.items()}
        pairs |= set(self.device_maps.get(to, {}).items())
        if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
            listed = ", ".join(sorted(f"{ours} to {theirs}" for ours, theirs in pairs))
            raise ValueError(f"`set_device_map` only supports 1-to-1 mapping, but would map {listed}")
        self._set_device_map(to, dict(pairs))

    def set_devices(self, devices: Sequence[DeviceType]) -> None:
        """Limits the devices of this worker that maps may name."""
        chosen = [_to_device(device) for device in devices]
        if torch.device("cpu") in chosen or len(set(chosen)) < len(chosen):
            raise ValueError(f"`set_devices` expects distinct npu devices, but got {devices}")
        self.devices = chosen
