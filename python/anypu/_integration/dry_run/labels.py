"""Tells the dry run's ledger which tensors are weights, gradients, an optimizer's state or buffers."""

import atexit
import functools
import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from anypu._native import C

from ..steps import steps_of

_Kind = C.npu.MemoryKind


def start() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    C.npu.set_memory_labeller(_label_all)
    atexit.register(_label_all)
    # A model that is gone by the end must have been labelled before.
    torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda _, __, parameter: _label(_Kind.WEIGHTS, [parameter])
    )
    move = Module._apply

    @functools.wraps(move)
    def move_and_label(module: Module, *args: Any, **kwargs: Any) -> Module:
        moved = move(module, *args, **kwargs)
        _label_module(module)
        return moved

    Module._apply = move_and_label  # type: ignore[method-assign,assignment]


def _plain_tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if is_traceable_wrapper_subclass(value):
            yield from _plain_tensors(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, torch.Tensor):
            yield value


def _label(kind: Any, values: Iterable[object]) -> None:
    C.npu.label_memory(kind, list(_plain_tensors(values)))


def _label_parameters(kind: Any, parameters: list[Any]) -> None:
    # DeepSpeed and Megatron keep a parameter's shard and its gradient under these names.
    _label(kind, (getattr(parameter, "ds_tensor", parameter) for parameter in parameters))
    _label(_Kind.GRADIENTS, (getattr(parameter, "main_grad", None) for parameter in parameters))
    _label(_Kind.GRADIENTS, (parameter.grad for parameter in parameters if parameter.is_leaf))


def _label_module(module: Module) -> None:
    parameters = vars(module).get("_parameters", {}).values()
    _label_parameters(_Kind.WEIGHTS, [parameter for parameter in parameters if parameter is not None])
    _label(_Kind.BUFFERS, vars(module).get("_buffers", {}).values())


def _label_optimizer(optimizer: Optimizer) -> None:
    tensors = [tensor for group in vars(optimizer).get("param_groups", []) for tensor in group["params"]]
    _label_parameters(_Kind.WEIGHTS, [x for x in tensors if isinstance(x, torch.nn.Parameter)])
    # The others are master copies.
    _label_parameters(_Kind.OPTIMIZER_STATE, tensors)
    for state in vars(optimizer).get("state", {}).values():
        _label(_Kind.OPTIMIZER_STATE, state.values() if isinstance(state, dict) else [state])


def _label_all() -> None:
    if not C.npu.started():
        return
    # Unlike isinstance, this wakes no lazy proxy.
    found = [each for each in gc.get_objects() if issubclass(type(each), (Module, Optimizer))]
    for each in sorted(found, key=lambda each: isinstance(each, Optimizer)):
        _label_optimizer(each) if isinstance(each, Optimizer) else _label_module(each)


@_disable_dynamo
def _before_step(optimizer: Optimizer, *_: object) -> None:
    _label_optimizer(optimizer) if steps_of(optimizer) else _label_all()
    C.npu.begin_optimizer_step()


@_disable_dynamo
def _after_step(optimizer: Optimizer, *_: object) -> None:
    _label_optimizer(optimizer)
    C.npu.end_optimizer_step(steps_of(optimizer))
