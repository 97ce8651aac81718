"""`torch.npu.FloatTensor`, `torch.npu.FloatStorage` and their kin."""

from typing import Any

import torch

_DTYPES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
}


class _TensorType(type):
    dtype: torch.dtype

    def __call__(cls, *sizes_or_data: Any, device: torch.device | str | int | None = None) -> torch.Tensor:
        return torch.empty(0, dtype=cls.dtype).new(*sizes_or_data).to("npu" if device is None else device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.device.type == "npu" and value.dtype == cls.dtype


class _StorageType(type):
    dtype: torch.dtype

    def __call__(
        cls, *size_or_data: Any, wrap_storage: torch.UntypedStorage | None = None
    ) -> torch.TypedStorage:
        if wrap_storage is not None:
            if size_or_data or wrap_storage.device.type != "npu":
                raise RuntimeError("wrap_storage takes an npu storage, and no other argument")
            return torch.TypedStorage(wrap_storage=wrap_storage, dtype=cls.dtype, _internal=True)
        return torch.empty(0, dtype=cls.dtype).new(*size_or_data).to("npu")._typed_storage()

    def __instancecheck__(cls, value: object) -> bool:
        return (
            isinstance(value, torch.TypedStorage) and value.device.type == "npu" and value.dtype == cls.dtype
        )


def _make(kind: type[type], name: str, dtype: torch.dtype) -> type:
    # `Tensor.type(cls)` reads the dotted name, which is why it needs no patch.
    return kind(f"torch.npu.{name}", (), {"dtype": dtype, "is_npu": True, "__module__": "builtins"})


TYPES = {
    prefix + suffix: _make(kind, prefix + suffix, dtype)
    for prefix, dtype in _DTYPES.items()
    for suffix, kind in (("Tensor", _TensorType), ("Storage", _StorageType))
}
