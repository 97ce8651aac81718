"""Runs on DTensors the operators for which a strategy is not enough, as the vendor's handlers do.

DTensor redistributes no keyword argument, divides no `head_num`, and knows no operator that communicates.
"""

import itertools
import math
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._collective_utils import redistribute_cost
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._redistribute import redistribute_local_tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .dtensor_splits import REPLICATED, Split, splits_of

_ATTENTION = "npu::npu_fusion_attention"

# One split for each dimension of the mesh.
Plan = tuple[Split, ...]


def is_needed(overload: Any) -> bool:
    is_grouped = overload.name.partition(".")[0] == "npu::npu_grouped_matmul"
    return bool(is_grouped or overload.communicates or overload.name.startswith(_ATTENTION))


def _meta(tensor: torch.Tensor) -> TensorMeta:
    return TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)


def _spec(operator: Any, overload: Any, tensor: torch.Tensor, mesh: DeviceMesh) -> DTensorSpec:
    if isinstance(tensor, DTensor):
        if tensor.device_mesh != mesh:
            raise ValueError(f"{overload.name} got DTensors on two meshes: {mesh} and {tensor.device_mesh}")
        return tensor._spec
    if overload.name.startswith(_ATTENTION):
        return DTensorSpec(mesh, (Replicate(),) * mesh.ndim, _meta(tensor))
    # This raises, unless DTensor would take the plain tensor for a replicated one.
    return DTensor._op_dispatcher._try_replicate_spec_for_scalar_tensor(operator, tensor, mesh)


def _wanted(plan: Plan, name: str, spec: DTensorSpec) -> DTensorSpec:
    return DTensorSpec(spec.mesh, tuple(split.of_argument(name) for split in plan), spec.tensor_meta)


def _cheapest_plan(overload: Any, splits: list[Split], specs: list[tuple[str, DTensorSpec]]) -> Plan:
    def can_divide(plan: Plan, name: str, spec: DTensorSpec) -> bool:
        even = [split.arguments.get(name) for split in plan if split.counted_by or overload.communicates]
        return all(
            parts == 1 or (spec.shape[dim] % parts == 0 if dim in even else spec.shape[dim] >= parts)
            for dim, parts in enumerate(_wanted(plan, name, spec).num_shards_map)
        )

    def cost(plan: Plan) -> tuple[float, int]:
        moves = [(spec, _wanted(plan, name, spec)) for name, spec in specs]
        moves = [(spec, wanted) for spec, wanted in moves if spec.placements != wanted.placements]
        return sum(redistribute_cost(*move) for move in moves), len(moves)

    mesh = specs[0][1].mesh
    candidates = itertools.product(splits, repeat=mesh.ndim)
    plans = [plan for plan in candidates if all(can_divide(plan, *each) for each in specs)]
    if not plans:
        shapes = ", ".join(f"{name} {list(spec.shape)}" for name, spec in specs)
        raise ValueError(f"{overload.name} cannot divide {shapes} evenly among {mesh.size()} ranks")
    return min(plans, key=cost)


def _gathered(part: torch.Tensor, placement: Any, ranks: int) -> torch.Tensor:
    shape = [size * ranks if placement.is_shard(dim) else size for dim, size in enumerate(part.shape)]
    return torch.empty(shape, dtype=part.dtype, device="meta")


def run(overload: Any, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A strategy is the program's own, and takes this one's place.
    if operator in DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs:
        del DTensor._op_dispatcher._custom_op_handlers[operator]
        return operator(*args, **kwargs)
    given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    mesh = next(each for each in tree_leaves(given) if isinstance(each, DTensor)).device_mesh
    if overload.communicates and (mesh.ndim, mesh.size()) != (1, given["world_size"]):
        raise ValueError(f"{overload.name} needs a mesh of one dimension and world_size ranks, not {mesh}")

    def spec_of(tensor: torch.Tensor) -> DTensorSpec:
        return _spec(operator, overload, tensor, mesh)

    specs = [
        (name, spec_of(each))
        for name, value in given.items()
        for each in tree_leaves(value)
        if torch.is_tensor(each)
    ]
    whole = tree_map_only(torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), given)
    splits = ([] if overload.communicates else [REPLICATED]) + splits_of(overload, whole)
    plan = _cheapest_plan(overload, splits, specs)

    def own_part(name: str, value: Any) -> Any:
        if type(value) is int:
            parts = math.prod(mesh.size(dim) for dim, split in enumerate(plan) if split.counted_by == name)
            return value // parts
        if not torch.is_tensor(value):
            return value
        spec, local = spec_of(value), value._local_tensor if isinstance(value, DTensor) else value
        wanted = _wanted(plan, name, spec)
        return (
            local if spec.placements == wanted.placements else redistribute_local_tensor(local, spec, wanted)
        )

    if mesh.get_coordinate() is None:
        parts = tree_map_only(
            torch.Tensor, lambda x: torch.empty(0, dtype=x.dtype), overload.empty_results(whole)
        )
    else:
        found = operator(
            **{name: tree_map(lambda x, name=name: own_part(name, x), value) for name, value in given.items()}
        )
        parts = list(found) if isinstance(found, tuple) else [found]
    if overload.communicates:
        wholes = [_gathered(part, plan[0].of_result(i), mesh.size()) for i, part in enumerate(parts)]
    else:
        wholes = overload.empty_results(whole)

    def joined(index: int, part: Any, model: Any) -> Any:
        if isinstance(part, list):
            return [joined(index, *pair) for pair in zip(part, model, strict=True)]
        if not torch.is_tensor(part):
            return part
        spec = DTensorSpec(mesh, tuple(split.of_result(index) for split in plan), _meta(model))
        return DTensor._op_dispatcher.wrap(part, spec)

    results = [joined(index, *pair) for index, pair in enumerate(zip(parts, wholes, strict=True))]
    return results[0] if len(results) == 1 else tuple(results)
