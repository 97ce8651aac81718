"""Plays both ranks of a mesh in turn, so that each DTensor rule meets the unsplit result."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves, tree_map_only

from anypu._integration.dtensor import _RULES
from fused.checking import on_npu
from fused.samples import SAMPLES, overload

RULE_OF = {name: rule for rule, names in _RULES.items() for name in names}
RULED = [sample for sample in SAMPLES if sample[0] in RULE_OF]


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("fake", FakeStore(), rank=0, world_size=2)
    yield DeviceMesh("npu", [0, 1])
    dist.destroy_process_group()


@pytest.mark.parametrize(("name", "args", "kwargs"), RULED, ids=[sample[0] for sample in RULED])
def test_each_split_gives_the_whole_result(mesh, name, args, kwargs):
    operator = overload(name)
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    expected = tree_leaves(operator(*on_npu(args), **on_npu(kwargs)))

    def run_as(rank, placements):
        def place(value, placement):
            local = value.chunk(2, placement.dim)[rank] if placement.is_shard() else value
            return DTensor.from_local(
                local.detach().npu().requires_grad_(value.requires_grad), mesh, [placement]
            )

        placed = [
            tree_map_only(torch.Tensor, lambda x, key=key: place(x, placements.get(key, Replicate())), value)
            for key, value in given.items()
        ]
        return tree_leaves(
            operator(*placed[: len(args)], **dict(zip(kwargs, placed[len(args) :], strict=True)))
        )

    arguments = {argument.name: argument.default_value for argument in declared} | given
    for placements in [{}, *(inputs for _, inputs in RULE_OF[name](arguments))]:
        for whole, *parts in zip(expected, run_as(0, placements), run_as(1, placements), strict=True):
            if not isinstance(whole, torch.Tensor):
                continue
            (placement,) = parts[0].placements
            first, second = (part.to_local() for part in parts)
            if placement.is_shard():
                first = torch.cat([first, second], placement.dim)
            torch.testing.assert_close(first + second if placement.is_partial() else first, whole)


def test_gradients_stay_sharded(mesh):
    x = DTensor.from_local(torch.randn(3, 2, 8, device="npu"), mesh, [Shard(0)]).requires_grad_()
    gamma, table = (
        DTensor.from_local(torch.randn(8, device="npu"), mesh).requires_grad_(on) for on in (True, False)
    )
    y = torch.ops.npu.npu_rotary_mul(torch.ops.npu.npu_rms_norm(x, gamma)[0], table, table)
    y = torch.ops.npu.npu_swiglu(torch.ops.npu.npu_fusion_attention(y, y, y, 2, "BSH")[0])
    y.backward(torch.ones_like(y))
    assert x.grad.placements == (Shard(0),) and gamma.grad.placements[0].is_partial()
