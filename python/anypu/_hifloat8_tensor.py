"""A tensor that keeps one HiFloat8 byte an element, and reports a wider dtype."""

import math
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .hifloat8 import decode, encode

_aten = torch.ops.aten
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_COPIES_OF_BYTES = (_aten.clone.default, _aten._unsafe_view.default)


def _encode_scaled(values: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    if scale is not None:
        return encode(values.float() / scale)
    return encode(values if values.dtype in _FLOATS else values.float())


def _as_scale(scale: torch.Tensor | float | None, device: torch.device) -> torch.Tensor | None:
    if scale is None:
        return None
    if isinstance(scale, torch.Tensor):
        if scale.numel() != 1:
            raise ValueError(f"scale must have one element, but has the shape {tuple(scale.shape)}")
        return scale.detach().to(device, torch.float32, copy=True).reshape(())
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, but is {scale}")
    return torch.full((), scale, dtype=torch.float32, device=device)


class _StraightThrough(torch.autograd.Function):
    """Converts a tensor, and passes its gradient back unchanged."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, convert: Any) -> torch.Tensor:
        return convert(tensor)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class HiFloat8Tensor(torch.Tensor):
    """Stands for `decode(data) * scale` in `dtype`.

    Views and clones stay HiFloat8, in-place operators encode their result, and others give plain tensors.
    """

    _data: torch.Tensor
    _scale: torch.Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        *,
        data: torch.Tensor,
        dtype: torch.dtype = torch.float32,
        scale: torch.Tensor | float | None = None,
    ) -> "HiFloat8Tensor":
        if data.element_size() != 1:
            raise cls._value_error(f"data must have 1-byte elements, but is {data.dtype}")
        if data.requires_grad:
            raise cls._value_error("data must not require a gradient")
        if dtype not in _FLOATS:
            raise cls._value_error(f"dtype must be float32, float16 or bfloat16, but is {dtype}")
        data = cls._place(data if data.dtype == torch.uint8 else data.view(torch.uint8))
        return cls._wrap(data, dtype, _as_scale(scale, data.device))

    @staticmethod
    def _place(tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    @staticmethod
    def _value_error(message: str) -> ValueError:
        return ValueError(message)

    @classmethod
    def _wrap(cls, data: torch.Tensor, dtype: torch.dtype, scale: torch.Tensor | None) -> "HiFloat8Tensor":
        self = torch.Tensor._make_wrapper_subclass(
            cls, data.shape, data.stride(), data.storage_offset(), dtype=dtype, device=data.device
        )
        self._data, self._scale = data, scale
        return self

    @classmethod
    def to_hifloat8(cls, tensor: torch.Tensor, scale: torch.Tensor | float | None = None) -> "HiFloat8Tensor":
        """Encodes `tensor / scale`, with ties away. The gradient passes through."""
        tensor = cls._place(tensor)
        dtype = tensor.dtype if tensor.dtype in _FLOATS else torch.float32
        factor = _as_scale(scale, tensor.device)
        return _StraightThrough.apply(
            tensor, lambda values: cls._wrap(_encode_scaled(values.contiguous(), factor), dtype, factor)
        )

    @classmethod
    def make_like(cls, tensor: "HiFloat8Tensor", *, data: torch.Tensor, **options: Any) -> "HiFloat8Tensor":
        """Wraps other bytes, by default with the dtype and scale of `tensor`."""
        return cls(data=data, **{"dtype": tensor.dtype, "scale": getattr(tensor, "_scale", None), **options})

    def _decoded(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or self.dtype
        if self._scale is None and dtype in _FLOATS:
            return decode(self._data, dtype)
        values = decode(self._data)
        return (values if self._scale is None else values.mul_(self._scale)).to(dtype)

    def from_hifloat8(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A plain, contiguous tensor. The gradient passes through."""
        if dtype not in (None, *_FLOATS, torch.uint8, torch.int32):
            raise KeyError(
                f"HiFloat8 decodes to float32, float16, bfloat16, uint8 and int32, but not {dtype}"
            )
        return _StraightThrough.apply(self, lambda tensor: tensor._decoded(dtype).contiguous())

    def to_dtype(self, dtype: torch.dtype) -> "HiFloat8Tensor":
        """The same bytes under another nominal dtype."""
        return _StraightThrough.apply(
            self, lambda tensor: self.make_like(tensor, data=tensor._data, dtype=dtype)
        )

    def float(self) -> torch.Tensor:
        return self.from_hifloat8(torch.float32)

    def half(self) -> torch.Tensor:
        return self.from_hifloat8(torch.float16)

    def bfloat16(self) -> torch.Tensor:
        return self.from_hifloat8(torch.bfloat16)

    def cpu(self, memory_format: torch.memory_format = torch.preserve_format) -> torch.Tensor:
        return self.from_hifloat8().cpu(memory_format=memory_format)

    def tolist(self) -> Any:
        return self._decoded().tolist()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, source: torch.Tensor) -> None:
        self._assign(source.detach())

    def _assign(self, source: torch.Tensor) -> None:
        # The scale stays, since views share it.
        if isinstance(source, HiFloat8Tensor) and source._scale is self._scale:
            self._data.copy_(source._data)
        else:
            plain = source._decoded(torch.float32) if isinstance(source, HiFloat8Tensor) else source
            self._data.copy_(_encode_scaled(plain.to(self.device), self._scale))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Inference mode delivers composites such as `to` whole, and they only may be views.
        if func.is_view and (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
            return parts
        first = args[0] if args else None
        if isinstance(first, HiFloat8Tensor):
            if func is _aten.copy_.default:
                first._assign(args[1])
                return first
            if func is _aten.view.dtype or torch.Tag.inplace_view in func.tags:
                raise NotImplementedError(
                    f"{func} would part a HiFloat8Tensor from its bytes. Decode it first."
                )
            if func.is_view or func in _COPIES_OF_BYTES:
                result = func(first._data, *args[1:], **kwargs)
                # A view is an inference tensor only if its base is.
                with torch.inference_mode(first.is_inference() if func.is_view else result.is_inference()):
                    return tree_map_only(
                        torch.Tensor, lambda data: first._wrap(data, first.dtype, first._scale), result
                    )

        plain_args, plain_kwargs = tree_map_only(HiFloat8Tensor, HiFloat8Tensor._decoded, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        written = {}
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info is None or not argument.alias_info.is_write:
                continue
            given, plain = (
                (args[index], plain_args[index])
                if index < len(args)
                else (kwargs.get(argument.name), plain_kwargs.get(argument.name))
            )
            for target, values in (
                zip(given, plain, strict=True) if isinstance(given, list) else [(given, plain)]
            ):
                if isinstance(target, HiFloat8Tensor):
                    target._assign(values)
                    written[id(values)] = target
        return tree_map_only(torch.Tensor, lambda tensor: written.get(id(tensor), tensor), result)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuild_v1, (type(self), self._data, self.dtype, self._scale, self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"HiFloat8Tensor(data={self._decoded()})"


def _rebuild_v1(
    cls: type[HiFloat8Tensor],
    data: torch.Tensor,
    dtype: torch.dtype,
    scale: torch.Tensor | None,
    requires_grad: bool,
) -> torch.Tensor:
    def is_tensor_of(value: object, wanted: torch.dtype) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype == wanted

    if not (
        isinstance(cls, type)
        and issubclass(cls, HiFloat8Tensor)
        and is_tensor_of(data, torch.uint8)
        and isinstance(dtype, torch.dtype)
        and dtype in _FLOATS
        and (scale is None or (is_tensor_of(scale, torch.float32) and scale.dim() == 0))
    ):
        raise ValueError(
            "This stored HiFloat8Tensor is damaged: expected bytes, a floating dtype and one scale"
        )
    return cls._wrap(data, dtype, scale).requires_grad_(requires_grad)


torch.serialization.add_safe_globals([HiFloat8Tensor, _rebuild_v1])
