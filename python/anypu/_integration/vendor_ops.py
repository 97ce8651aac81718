"""What the vendor's operators need of PyTorch's Python half."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch._library.utils import RegistrationHandle

from anypu._native import C
from anypu._torch_compat import register_fake_over_meta


def packet_of(name: str) -> Any:
    """From a name such as "npu::npu_grouped_matmul.List"."""
    namespace, _, rest = name.partition("::")
    return getattr(getattr(torch.ops, namespace), rest.partition(".")[0])


def operator_of(name: str) -> Any:
    return getattr(packet_of(name), name.partition(".")[2] or "default")


def offered() -> list[Any]:
    """The overloads that are anypu's and not the program's."""
    return [overload for overload in C.vendor_ops.overloads() if overload.is_offered]


def _renaming(function: Callable[..., Any], overload: Any) -> Callable[..., Any]:
    old, _, new = overload.old_names.partition("=")
    first, *others = old.split("+")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function(*args)
        if new not in kwargs and all(name in kwargs for name in (first, *others)):
            C.npu.note_finding(
                "kernel-limit",
                overload.name,
                f"It has no argument `{first}`.",
                evidence="Ascend/pytorch torchnpugen/custom_functions.py",
                instead=f"Pass {new}={f'({old})'.replace('+', ', ') if others else '...'}.",
                code=1001,
            )
            value = kwargs.pop(first)
            kwargs[new] = [value, *map(kwargs.pop, others)] if others else value
        return function(*args, **kwargs)

    return call


def _accept_old_names_of(overload: Any) -> None:
    for operator in (operator_of(overload.name), packet_of(overload.name)) if overload.old_names else ():
        operator._op = _renaming(operator._op, overload)
        # TorchScript knows an operator by the identity of this function.
        torch.jit._builtins._register_builtin(operator._op, overload.name.partition(".")[0])


def accept_old_names(_: ModuleType) -> None:
    for overload in offered():
        _accept_old_names_of(overload)


def _results_without_values(overload: Any, names: list[str], *args: Any, **kwargs: Any) -> Any:
    results = overload.empty_results(dict(zip(names, args, strict=False)) | kwargs)
    return results[0] if len(results) == 1 else tuple(results) or None


def allow_host_tensors_in_traces() -> None:
    """Fake tensors refuse a call on two devices, unless the operator has a rule in Python."""
    for overload in offered():
        if overload.on_host:
            names = [argument.name for argument in operator_of(overload.launched_as)._schema.arguments]
            rule = functools.partial(_results_without_values, overload, names)
            register_fake_over_meta(overload.launched_as, rule)


def _follow_new_owner(name: str) -> None:
    """Whoever holds the packet must reach the present definitions, and none of the overloads it remembers."""
    packet = packet_of(name)
    torch._ops._refresh_packet(packet)
    while packet._dir:
        delattr(packet, packet._dir.pop())
    for overload in offered():
        if overload.name.partition(".")[0] == name:
            _accept_old_names_of(overload)


def _give_back(name: str, registrations: Any, defined: set[str]) -> None:
    registrations.reset()
    # Or else PyTorch would go on to discard the packet.
    defined -= {each for each in defined if each.partition(".")[0] == name}
    C.vendor_ops.reinstate(name)
    _follow_new_owner(name)


def yield_to_the_program(library: ModuleType) -> None:
    original = library.Library.define

    @functools.wraps(original)
    def define(self: Any, schema: str, *args: Any, **kwargs: Any) -> Any:
        name = f"{self.ns}::{schema.partition('(')[0].partition('.')[0].rpartition('::')[2].strip()}"
        if not C.vendor_ops.withdraw(name):
            return original(self, schema, *args, **kwargs)
        try:
            result = original(self, schema, *args, **kwargs)
        except BaseException:
            C.vendor_ops.reinstate(name)
            raise
        finally:
            _follow_new_owner(name)
        give_back = functools.partial(_give_back, name, self.m, self._op_defs)
        self._registration_handles.append(RegistrationHandle(give_back))
        return result

    library.Library.define = define
