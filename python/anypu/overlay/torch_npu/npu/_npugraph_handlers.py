"""How `auto_dispatch_capture` captures and updates the calls of an operator. Programs can add their own."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch.utils._pytree import tree_map

from anypu._native import C

_Keywords = dict[str, Any]
# "arg" with a position, or "kwarg" with a name, and then the key of an update that goes there.
_UpdateSpec = tuple[str, Any, str]


def kept_for_updates(value: Any) -> Any:
    """Device tensors without their ownership, which stays with the graph's pool, and a copy of the rest."""

    def keep(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return copy.deepcopy(leaf)
        return C.npu.weak_alias_of(leaf) if leaf.device.type == "npu" else leaf.clone()

    return tree_map(keep, value)


class NpuGraphOpHandler:
    """An update replaces the call's keywords of the same names, and what `UPDATE_SPECS` adds.

    A class method `should_handle(func, args, kwargs)` may turn a call down.
    """

    UPDATE_SPECS: ClassVar[dict[str, list[_UpdateSpec]]] = {}

    @classmethod
    def prepare_capture(cls, func: Any, args: Sequence[Any], kwargs: _Keywords) -> tuple[Any, Any, _Keywords]:
        """The call that is captured in this one's place."""
        return func, args, kwargs

    @classmethod
    def postprocess_result(cls, result: Any, kwargs: _Keywords) -> Any:
        return result

    @classmethod
    def get_update_specs(cls, op_name: str) -> list[_UpdateSpec]:
        return cls.UPDATE_SPECS.get(op_name, [])

    @classmethod
    def update_args(cls, dispatch_record: Any, update_input: Mapping[str, Any]) -> None:
        places = {"arg": dispatch_record.args, "kwarg": dispatch_record.kwargs}
        for kind, place, key in cls.get_update_specs(dispatch_record.op_cache_entry.__name__):
            if key in update_input and (kind == "kwarg" or place < len(dispatch_record.args)):
                places[kind][place] = update_input[key]

    @classmethod
    def record_wrap_kwarg(cls, key: str, value: Any, tensor_param_names: Sequence[str]) -> Any:
        """What is kept of a keyword's value."""
        return kept_for_updates(value)


_Handler = TypeVar("_Handler", bound=type[NpuGraphOpHandler])
_NPU_GRAPH_OP_HANDLERS: dict[str, type[NpuGraphOpHandler]] = {}


def register_npu_graph_handler(op_names: str | Sequence[str]) -> Callable[[_Handler], _Handler]:
    """A class decorator. The names are those of overloads, such as "add.out"."""

    def register(handler: _Handler) -> _Handler:
        for name in [op_names] if isinstance(op_names, str) else op_names:
            if name in _NPU_GRAPH_OP_HANDLERS:
                logging.getLogger("torch_npu.aclgraph").warning("The handler of %s is being overridden", name)
            _NPU_GRAPH_OP_HANDLERS[name] = handler
        return handler

    return register


@register_npu_graph_handler(
    [
        f"npu_fused_infer_attention_score{version}.{form}"
        for version in ("", "_v2")
        for form in ("default", "out")
    ]
)
class _InferenceAttention(NpuGraphOpHandler):
    @classmethod
    def prepare_capture(cls, func: Any, args: Sequence[Any], kwargs: _Keywords) -> tuple[Any, Any, _Keywords]:
        """An update must write where the capture did, so the call becomes its `.out` form."""
        packet = func.overloadpacket
        if func is packet.out:
            return func, args, kwargs
        workspace = getattr(torch.ops.npu, f"_{packet.__name__}_get_max_workspace")(*args, **kwargs)
        allocate = getattr(torch.ops.npu, f"_{packet.__name__}_infer_output").default
        known = {each.name: kwargs[each.name] for each in allocate._schema.arguments if each.name in kwargs}
        return (
            packet.out,
            args,
            kwargs | {"workspace": workspace, "out": list(allocate(args[0], args[2], **known))},
        )


@register_npu_graph_handler(["_npu_paged_attention.default", "npu_multi_head_latent_attention.out"])
class _PagedAttention(NpuGraphOpHandler):
    UPDATE_SPECS: ClassVar = {
        "_npu_paged_attention.default": [("arg", 7, "context_lens")],
        "npu_multi_head_latent_attention.out": [("arg", 5, "context_lens")],
    }
