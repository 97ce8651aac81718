"""Makes a device misbehave, so that recovery code can be tested."""

import warnings
from typing import Any

_KINDS = ["bit_flip", "allocation", "launch"]


class Fault:
    """An armed fault. As a context manager it is cancelled on exit, and warns if it never fired."""

    def __init__(self, native: Any) -> None:
        self._native = native

    @property
    def fired(self) -> int:
        """How many launches or allocations it has hit."""
        return self._native.fired()

    def cancel(self) -> None:
        self._native.disarm()

    def __enter__(self) -> "Fault":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.cancel()
        if not self.fired and error_type is None:
            warnings.warn("The injected fault never fired.", stacklevel=2)


def _launch_name(operator: object) -> str:
    import torch

    text = str(operator).strip().removeprefix("torch.ops.").removesuffix(".default")
    for scope in ("aten", "npu", "anypu"):
        if text.startswith(f"{scope}."):
            text = text.replace(".", "::", 1)
    for name in [text] if "::" in text else [f"{scope}::{text}" for scope in ("aten", "npu", "anypu")]:
        schemas = torch._C._jit_get_schemas_for_operator(name.partition(".")[0])
        overloads = [f"{schema.name}.{schema.overload_name}".rstrip(".") for schema in schemas]
        overloads = [overload for overload in overloads if name in (overload, overload.partition(".")[0])]
        if not overloads:
            continue
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        known = [overload for overload in overloads if torch._C._dispatch_has_kernel(overload)]
        own = [overload for overload in known if overload == name or not overload.endswith("out")]
        if all(has_kernel(overload, "CompositeImplicitAutograd") for overload in own):
            raise ValueError(f"{name} is composed of other operators. Name one of those, such as mm.")
        return name
    raise ValueError(f"There is no operator named {text!r}.")


def inject_fault(
    kind: str,
    operator: object = None,
    *,
    device: Any = None,
    after: int = 0,
    count: int = 1,
    bit: int | None = None,
    element: int = 0,
) -> Fault:
    """Arms a fault on one npu device.

    Args:
        kind: "bit_flip" corrupts a result silently. "allocation" raises `torch.OutOfMemoryError`. "launch"
            drops an operator's work, and the next synchronization raises.
        operator: Such as "mm", "aten::add.Tensor" or `torch.ops.aten.mm`. By default, any launch.
        device: By default, the current one.
        after: How many matching launches or allocations pass first.
        count: How many then fail.
        bit: Counted from the lowest. The default is the second highest, the top of a float's exponent.
        element: Counted in row-major order in the first result, modulo its size.
    """
    import torch

    from .._native import C

    if not C.npu.is_enabled():
        raise RuntimeError("inject_fault needs the npu device. Use `anypu run` or anypu.npu.enable().")
    name = str(kind).strip().lower().replace("-", "_").replace(" ", "_")
    if name not in _KINDS:
        raise ValueError(f"kind must be one of {_KINDS}, but is {kind!r}")
    if min(after, count - 1, bit or 0, element) < 0:
        raise ValueError("count must be positive, and after, bit and element must not be negative")
    if name == "allocation" and operator is not None:
        raise ValueError("An allocation fault takes no operator.")
    if name != "bit_flip" and (bit is not None or element):
        raise ValueError("Only a bit flip takes bit and element.")
    where = torch.device("npu" if device is None else f"npu:{device}" if isinstance(device, int) else device)
    if where.type != "npu":
        raise ValueError(f"Faults can be injected only into npu devices, but got {where}")
    index = -1 if where.index is None else where.index
    launch = "" if operator is None else _launch_name(operator)
    return Fault(C.npu.Fault(_KINDS.index(name), index, launch, after, count, element, bit))
