"""Plays both ranks of a mesh in turn, so that each DTensor rule meets the unsplit result."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves, tree_map_only

from fused import families
from fused.samples import SAMPLES
from support import run_on, since

# test_sharding_on_ranks.py has those that communicate.
RULED = [sample for sample in SAMPLES if sample.overload.can_be_split and not sample.overload.communicates]
SPLITS = families.merged("SPLITS")


def splits_of(sample):
    return [dims for dims, *_ in sample.overload.splits(sample.arguments)]


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield DeviceMesh("npu", [0, 1])
    dist.destroy_process_group()


def test_no_rule_has_lost_a_split():
    found = {name: tuple(len(splits_of(s)) for s in RULED if s.name == name) for name in SPLITS}
    assert found == SPLITS
    assert all(any(splits_of(s) for s in RULED if s.name == sample.name) for sample in RULED)


@pytest.mark.parametrize("sample", RULED, ids=lambda sample: sample.name)
def test_each_split_gives_the_whole_result_without_communicating(mesh, sample):
    def run(place):
        arguments = {
            name: tree_map_only(torch.Tensor, lambda x, name=name: place(x.detach().npu(), name), value)
            for name, value in sample.arguments.items()
        }
        with CommDebugMode() as communication:
            results = tree_leaves(sample.operator(**arguments))
        assert communication.get_total_counts() == 0
        return [result for result in results if isinstance(result, torch.Tensor)]

    def run_as(rank, dims):
        def place(x, name):
            if name in sample.overload.on_host:
                return x.cpu()
            if name not in dims:
                return DTensor.from_local(x, mesh, [Replicate()])
            return DTensor.from_local(x.chunk(2, dims[name])[rank].contiguous(), mesh, [Shard(dims[name])])

        return run(place)

    if torch.__version__ < "2.11" and sample.overload.written:
        with pytest.raises(RuntimeError, match=r"on DTensors needs PyTorch 2\.11"):
            run_as(0, {})
        return
    expected = run(lambda x, name: x.cpu() if name in sample.overload.on_host else x)
    for dims in [{}, *splits_of(sample)]:
        ranks = run_as(0, dims), run_as(1, dims)
        assert ranks[0][0].placements[0].is_replicate() == (not dims)
        for whole, *parts in zip(expected, *ranks, strict=True):
            (placement,) = parts[0].placements
            first, second = (part.to_local() for part in parts)
            if placement.is_shard():
                first = torch.cat([first, second], placement.dim)
            torch.testing.assert_close(first + second if placement.is_partial() else first, whole)


@since("2.11", "an operator without results on DTensors")
def test_state_that_is_updated_is_never_redistributed(mesh):
    """The update would go to a copy."""
    (sample,) = [sample for sample in RULED if sample.name == "npu_apply_adam.out"]

    def step(rows, placement):
        state = [DTensor.from_local(torch.ones(rows, 2, device="npu"), mesh, [placement]) for _ in range(3)]
        grad = DTensor.from_local(torch.ones(4, 2, device="npu"), mesh)
        return sample.operator(**sample.arguments | {"grad": grad, "out": state})[0]

    assert step(2, Shard(0)).to_local().lt(1).all()
    with pytest.raises(RuntimeError, match="out placed as they are"):
        step(4, Partial())


def test_a_programs_own_rule_replaces_a_handler():
    code = """
        import torch, torch.distributed as dist
        from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard
        from torch.distributed.tensor.experimental import register_sharding
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)

        @register_sharding(torch.ops.npu.npu_fusion_attention.default)
        def only_split(*arguments):
            return [([Shard(0)] * 3 + [Replicate()] + [None] * 3, [Shard(0)] * 3 + [None] * 2)]

        x = DTensor.from_local(torch.ones(2, 3, 8).npu(), DeviceMesh("npu", [0, 1]))
        assert torch.ops.npu.npu_fusion_attention(x, x, x, 2, "BSH")[0].placements == (Shard(0),)
    """
    run_on(code)


def test_gradients_stay_sharded(mesh):
    x = DTensor.from_local(torch.randn(3, 2, 8, device="npu"), mesh, [Shard(0)]).requires_grad_()
    gamma, table = (
        DTensor.from_local(torch.randn(8, device="npu"), mesh).requires_grad_(on) for on in (True, False)
    )
    y = torch.ops.npu.npu_rotary_mul(torch.ops.npu.npu_rms_norm(x, gamma)[0], table, table)
    y = torch.ops.npu.npu_swiglu(torch.ops.npu.npu_fusion_attention(y, y, y, 2, "BSH")[0])
    y.backward(torch.ones_like(y))
    assert x.grad.placements == (Shard(0),) and gamma.grad.placements[0].is_partial()


@pytest.mark.parametrize("dim", [0, 1])
def test_pytorchs_attention_stays_split(mesh, dim):
    attention = torch.nn.functional.scaled_dot_product_attention
    local = torch.randn(2, 2, 5, 8, device="npu", requires_grad=True)
    x = DTensor.from_local(local.detach(), mesh, [Shard(dim)]).requires_grad_()
    results = [(y, *torch.autograd.grad(y, z, y.detach())) for z in (x, local) for y in [attention(z, z, z)]]
    for split, part in zip(*results, strict=True):
        assert split.placements == (Shard(dim),) and split.to_local().equal(part)
