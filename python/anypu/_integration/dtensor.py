"""Gives DTensor the ways in which each of the vendor's operators may be split, and fused attention."""

from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import OpSchema, OpStrategy, RuntimeSchemaInfo, TupleStrategy
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

from anypu._torch_compat import check_dtensor_can_return, children_of, expand_to_mesh

from . import dtensor_handler
from .dtensor_splits import REPLICATED, Split, splits_of
from .vendor_ops import offered, operator_of


def _members(value: Any) -> list[Any]:
    if isinstance(value, TupleStrategy):
        return children_of(value)
    return list(value) if isinstance(value, list | tuple) else [value]


def _tensors(value: Any) -> list[OpStrategy]:
    return [member for member in _members(value) if isinstance(member, OpStrategy)]


def _without_values(value: Any) -> Any:
    """DTensor passes each tensor as the placements that it has."""
    if isinstance(value, OpStrategy):
        meta: Any = value.strategies[0].output_spec.tensor_meta
        return torch.empty(meta.shape, dtype=meta.dtype, device="meta")
    return [_without_values(member) for member in _members(value)] if _tensors(value) else value


def _choice(given: dict[str, Any], results: list[Any], split: Split) -> list[Any]:
    """The placements of all results and then of all tensor arguments, on one dimension of a mesh."""
    choice: list[Placement | None] = []
    for index, result in enumerate(results):
        choice += [split.of_result(index) if torch.is_tensor(member) else None for member in _members(result)]
    for name, value in given.items():
        choice += [split.of_argument(name)] * len(_tensors(value))
    return choice


def _leaves_in_place(option: Any, given: dict[str, Any], fixed: list[str]) -> bool:
    tensors = [(name, tensor) for name, value in given.items() for tensor in _tensors(value)]
    return all(
        name not in fixed or wanted.placements == tensor.strategies[0].output_spec.placements
        for (name, tensor), wanted in zip(tensors, option.input_specs or (), strict=True)
    )


def _strategy(overload: Any, call: OpSchema) -> OpStrategy:
    names = (argument.name for argument in call.op._schema.arguments)
    given = dict(zip(names, call.args_schema, strict=False)) | call.kwargs_schema
    arguments = {name: _without_values(value) for name, value in given.items()}
    results = overload.empty_results(arguments)
    check_dtensor_can_return(overload.name, results)
    choices = [_choice(given, results, split) for split in (REPLICATED, *splits_of(overload, arguments))]
    count = sum(len(_members(result)) for result in results)
    tensors = [tensor for value in given.values() for tensor in _tensors(value)]
    strategy = expand_to_mesh(call, tensors, choices, count)
    # A write to a redistributed copy would be lost, and DTensor never redistributes a keyword argument.
    fixed = [name for name in (*overload.written, *call.kwargs_schema) if _tensors(given.get(name))]
    options = [option for option in strategy.strategies if _leaves_in_place(option, given, fixed)]
    if not options:
        raise RuntimeError(f"{overload.name} cannot run with {', '.join(fixed)} placed as they are: {call}")
    return OpStrategy(options)


def _attention_strategy(call: OpSchema) -> OpStrategy:
    """For both directions of scaled_dot_product_attention. Its tensors begin with the batch and the heads."""
    names = (argument.name for argument in call.op._schema.arguments)
    given: dict[str, Any] = dict(zip(names, call.args_schema, strict=False))
    query, key = given["query"], given["key"]
    # Ranks with equal seeds would drop the same entries of different samples.
    dims = [] if given.get("dropout_p") else [0, 1] if query.shape[1] == key.shape[1] else [0]

    def choice(dim: int | None) -> list[Placement | None]:
        split = Replicate() if dim is None else Shard(dim)
        results = [split] * 3 + [None] if "grad_out" in given else [split] * 2 + [None] * 7
        tensors = [value for value in given.values() if isinstance(value, OpStrategy)]
        whole = [dim is None or each.ndim < 3 or each.shape[dim] != query.shape[dim] for each in tensors]
        return [*results, *(Replicate() if is_whole else split for is_whole in whole)]

    choices = [choice(dim) for dim in (None, *dims)]
    count = len(call.op._schema.returns)
    return expand_to_full_mesh_op_strategy(call.get_mesh_from_args(), call, choices, input_index=count)


def _register() -> None:
    propagator = DTensor._op_dispatcher.sharding_propagator
    for direction in ("", "_backward"):
        operator = operator_of(f"aten::_scaled_dot_product_fused_attention_overrideable{direction}")
        if operator not in propagator.op_strategy_funcs:
            propagator.register_op_strategy(operator, _attention_strategy, RuntimeSchemaInfo(static_argnum=0))
    for overload in (each for each in offered() if each.can_be_split):
        operator = operator_of(overload.launched_as)
        if dtensor_handler.is_needed(overload):
            DTensor._op_dispatcher._custom_op_handlers[operator] = partial(dtensor_handler.run, overload)
        else:
            keywords = [argument.name for argument in operator._schema.arguments if argument.kwarg_only]
            # Every argument is part of the key under which DTensor remembers its choice.
            key = RuntimeSchemaInfo(static_argnum=0, static_kwargkey=keywords, needs_pytree=True)
            propagator.register_op_strategy(operator, partial(_strategy, overload), key)


_register()
