"""DTensor rules for the vendor's operators.

A rule yields the ways in which an operator may be split over one mesh dimension: the placements of its
results, and those of its arguments by name. An argument that is not named is replicated. Replicating all is
always allowed.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import OpSchema, OpStrategy, RuntimeSchemaInfo, TupleStrategy
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

# Tensors appear as their strategies, which have `shape` and `ndim`.
Arguments = dict[str, Any]
Splits = Iterator[tuple[list[Placement], dict[str, Placement]]]
Rule = Callable[[Arguments], Splits]


def _pointwise(arguments: Arguments) -> Splits:
    for dim in range(arguments["self"].ndim):
        yield [Shard(dim)], dict.fromkeys(("self", "grad"), Shard(dim))


def _adam(arguments: Arguments) -> Splits:
    for dim in range(arguments["grad"].ndim):
        yield [Shard(dim)] * 3, dict.fromkeys(("grad", "max_grad_norm", "var", "m", "v"), Shard(dim))


def _rms_norm(arguments: Arguments) -> Splits:
    x = arguments["x1" if "x1" in arguments else "self"]
    for dim in range(x.ndim - arguments["gamma"].ndim):
        results: list[Placement] = [Shard(dim), Partial()] if "dy" in arguments else [Shard(dim)] * 3
        yield results, dict.fromkeys(("self", "x1", "x2", "dy", "rstd"), Shard(dim))


def _gated(arguments: Arguments) -> Splits:
    rank = arguments["self"].ndim
    for dim in range(rank):
        if dim != arguments["dim"] % rank:
            yield [Shard(dim)] * 2, dict.fromkeys(("self", "grad_output", "gelu"), Shard(dim))


def _rotary(arguments: Arguments) -> Splits:
    rank = arguments["self"].ndim
    for dim in range(rank - 1):
        inputs: dict[str, Placement] = {"self": Shard(dim), "grad": Shard(dim)}
        for name in ("r1", "r2"):
            own = dim - rank + arguments[name].ndim
            if own >= 0 and arguments[name].shape[own] > 1:
                inputs[name] = Shard(own)
        yield [Shard(dim), inputs.get("r1", Partial()), inputs.get("r2", Partial())], inputs


def _cross_entropy(arguments: Arguments) -> Splits:
    # A mean divides by the weight of all samples, which no rank knows.
    if arguments["reduction"] == "mean":
        return
    inputs: dict[str, Placement] = dict.fromkeys(("input", "log_prob", "target"), Shard(0))
    per_sample = arguments["reduction"] == "none"
    if "input" in arguments:
        yield [Shard(0) if per_sample else Partial(), Shard(0), Replicate(), Replicate()], inputs
    else:
        yield [Shard(0)], inputs | {"grad_loss": Shard(0) if per_sample else Replicate()}


def _token_rows(arguments: Arguments) -> Splits:
    names = ("tokens", "permuted_tokens", "grad_permuted_tokens", "grad_unpermuted_tokens")
    sums_over_width = "grad_unpermuted_tokens" in arguments and arguments["probs"] is not None
    yield [Shard(1), Partial() if sums_over_width else Replicate()], dict.fromkeys(names, Shard(1))


def _attention(arguments: Arguments) -> Splits:
    # Only the batch: `head_num` and the length lists are plain numbers, which DTensor cannot divide.
    dim = arguments["input_layout"].upper().find("B")
    if dim < 0 or arguments["prefix"]:
        return
    inputs: dict[str, Placement] = dict.fromkeys(("query", "key", "value", "dy", "attention_in"), Shard(dim))
    inputs |= dict.fromkeys(("softmax_max", "softmax_sum"), Shard(0))
    for name in ("pse", "atten_mask"):
        if arguments[name] is not None and arguments[name].ndim == 4 and arguments[name].shape[0] > 1:
            inputs[name] = Shard(0)
    # Ranks with equal seeds would drop the same entries of different samples.
    if arguments["keep_prob"] < 1:
        return
    if "dy" in arguments:
        dsink = Replicate() if arguments["sink"] is None else Partial()
        yield [Shard(dim), Shard(dim), Shard(dim), inputs.get("pse", Partial()), dsink], inputs
    else:
        yield [Shard(dim), Shard(0), Shard(0), Replicate()], inputs


def _grouped_matmul(arguments: Arguments) -> Splits:
    x, weight = arguments["x"], arguments["weight"]
    if len(x) > 1 or len(weight) > 1 or arguments["bias"] is not None or x[0].ndim != 2:
        return
    last = weight[0].ndim - 1
    if arguments["group_type"] == 2:
        yield [Shard(2)], {"weight": Shard(1)}
        yield [Shard(1)], {"x": Shard(0)}
    else:
        yield [Shard(1)], {"weight": Shard(last)}
        yield [Partial()], {"x": Shard(1), "weight": Shard(last - 1)}


_RULES: dict[Rule, tuple[str, ...]] = {
    _pointwise: ("fast_gelu", "npu_fast_gelu", "npu_fast_gelu_backward"),
    _adam: ("npu_apply_adam.out", "npu_apply_adam_w.out"),
    _rms_norm: ("npu_rms_norm", "npu_add_rms_norm", "npu_rms_norm_backward"),
    _gated: ("npu_swiglu", "npu_swiglu_backward", "npu_geglu", "npu_geglu_grad"),
    _rotary: ("npu_rotary_mul", "npu_rotary_mul_backward"),
    _cross_entropy: ("npu_cross_entropy_loss", "npu_cross_entropy_loss_backward"),
    _token_rows: (
        "npu_moe_token_permute",
        "npu_moe_token_permute_grad_v2",
        "npu_moe_token_unpermute",
        "npu_moe_token_unpermute_grad_v2",
    ),
    _attention: ("npu_fusion_attention", "npu_fusion_attention_grad"),
    _grouped_matmul: ("npu_grouped_matmul", "npu_grouped_matmul.List"),
}


def _count_tensors(value: Any) -> int:
    return sum(map(_count_tensors, value)) if isinstance(value, list) else int(isinstance(value, OpStrategy))


def _result_slots(call: OpSchema, arguments: Arguments) -> list[bool]:
    """Whether each result, or each member of a list of results, is a tensor."""
    if "split_item" in arguments:
        return [True] * (1 if (arguments["split_item"] or 0) >= 2 else _count_tensors(arguments["weight"]))
    slots = [isinstance(result.type, torch.TensorType) for result in call.op._schema.returns]
    if "scale_value" in arguments:
        slots[3] = arguments["pse"] is not None
    return slots


def _strategy(rule: Rule, call: OpSchema) -> OpStrategy:
    declared = call.op._schema.arguments
    given = dict(zip((argument.name for argument in declared), call.args_schema, strict=False))
    given = {
        name: list(value.children) if isinstance(value, TupleStrategy) else value
        for name, value in (given | call.kwargs_schema).items()
    }
    arguments = {argument.name: argument.default_value for argument in declared} | given
    slots = _result_slots(call, arguments)
    everything_replicated: tuple[list[Placement], dict[str, Placement]] = ([Replicate()] * len(slots), {})
    choices = []
    for results, inputs in [everything_replicated, *rule(arguments)]:
        choice = [results[index] if is_tensor else None for index, is_tensor in enumerate(slots)]
        for name, value in given.items():
            choice += [inputs.get(name, Replicate())] * _count_tensors(value)
        choices.append(choice)
    strategy = expand_to_full_mesh_op_strategy(
        call.get_mesh_from_args(), call, choices, input_index=len(slots)
    )
    if "split_item" in arguments and len(slots) == 1:
        for option in strategy.strategies:
            option.output_specs = (option.output_spec,)
    return strategy


def _register() -> None:
    for rule, names in _RULES.items():
        for name in names:
            base, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.npu, base), overload or "default")
            keywords = [argument.name for argument in operator._schema.arguments if argument.kwarg_only]
            # Every argument is part of the key under which DTensor remembers its choice.
            key = RuntimeSchemaInfo(static_argnum=0, static_kwargkey=keywords, needs_pytree=True)
            propagator = DTensor._op_dispatcher.sharding_propagator
            propagator.register_op_strategy(operator, partial(_strategy, rule), key)


_register()
