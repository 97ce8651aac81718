"""DTensors that have to move before one of the vendor's operators, on real ranks and against float64."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from distributed.ranks import joined, on_every_rank

ops = torch.ops.npu
ANYWHERE = [Replicate(), Shard(0), Shard(1)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    yield from joined(4, "cpu:gloo,npu:hccl", tmp_path_factory)


def line():
    return DeviceMesh.from_group(dist.group.WORLD, "npu")


def spread(tensor, mesh, *placements):
    return distribute_tensor(tensor.detach().npu(), mesh, placements).requires_grad_(tensor.requires_grad)


def assert_whole(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found.full_tensor().cpu().double(), expected, atol=tolerance, rtol=tolerance)


@on_every_rank
def test_attention_over_the_batch_and_the_heads(rank, size):
    torch.manual_seed(0)
    mesh, mask = DeviceMesh("npu", [[0, 1], [2, 3]]), torch.ones(5, 5, dtype=torch.bool).triu(1)

    def attend(query, key, value):
        return ops.npu_fusion_attention(query, key, value, 4, "BNSD", atten_mask=on_device, scale=0.5)[0]

    on_device, compiled = mask.npu(), torch.compile(attend, backend="aot_eager", fullgraph=True)
    # Three samples do not divide evenly, and one head of keys not at all.
    for function, key_heads in [(attend, 2), (attend, 1), (compiled, 2)]:
        inputs = [torch.randn(3, heads, 5, 8, requires_grad=True) for heads in (4, key_heads, key_heads)]
        expected = torch.nn.functional.scaled_dot_product_attention(
            *(x.double() for x in inputs), ~mask, scale=0.5, enable_gqa=True
        )
        grad = torch.randn(3, 4, 5, 8)
        expected.backward(grad)
        placed = [spread(x, mesh, Shard(0), Shard(1) if x.size(1) > 1 else Replicate()) for x in inputs]
        found = function(*placed)
        assert found.placements[0] == Shard(0) and found.placements[1].is_shard(1) == (key_heads == 2)
        assert_whole(found, expected)
        found.backward(spread(grad, mesh, Replicate(), Shard(2)))
        for split, whole in zip(placed, inputs, strict=True):
            assert_whole(split.grad, whole.grad.double())


@on_every_rank
def test_grouped_products_move_their_keyword_arguments(rank, size):
    torch.manual_seed(0)
    mesh, x, weight, bias = line(), torch.randn(8, 6), torch.randn(4, 6, 7), torch.randn(4, 7)
    ends, experts = torch.tensor([1, 1, 5, 8]), [0, 2, 2, 2, 2, 3, 3, 3]
    expected = torch.einsum("mk,mkn->mn", x.double(), weight[experts].double()) + bias[experts]
    for of_x, of_weight, of_bias in itertools.product(ANYWHERE, [*ANYWHERE, Shard(2)], ANYWHERE):
        options = {"bias": [spread(bias, mesh, of_bias)], "split_item": 2, "group_type": 0}
        factors = [spread(x, mesh, of_x)], [spread(weight, mesh, of_weight)]
        [found] = ops.npu_grouped_matmul(*factors, group_list=spread(ends, mesh, Shard(0)), **options)
        assert_whole(found, expected)
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        ops.npu_grouped_matmul(*factors, group_list=ends.npu(), **options)


@on_every_rank
def test_a_rank_outside_the_mesh_gets_only_the_shape(rank, size):
    mesh = DeviceMesh("npu", [0, 1])
    x, weight = (spread(torch.ones(shape), mesh, Shard(0)) for shape in [(2, 4), (4, 6)])
    [found] = ops.npu_grouped_matmul([x], [weight], group_type=-1)
    assert found.shape == (2, 6) and (
        found.full_tensor().eq(4).all() if rank < 2 else not found.to_local().numel()
    )


@on_every_rank
def test_products_that_communicate(rank, size):
    torch.manual_seed(0)
    mesh, name = line(), dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
    x, weight = torch.randn(8, 1024).half(), torch.randn(1024, 4).div(32).half()
    expected = x.double() @ weight.double()
    for of_x, of_weight in itertools.product(ANYWHERE, repeat=2):
        factors = spread(x, mesh, of_x), spread(weight, mesh, of_weight)
        product, gathered = ops.npu_all_gather_base_mm(*factors, name, size)
        assert_whole(product, expected, 0.01)
        assert gathered.to_local().cpu().equal(x) and gathered.shape == x.shape
        assert of_weight != Shard(1) or product.placements == (Shard(1),)
        product = ops.npu_mm_reduce_scatter_base(*factors, name, size)
        assert product.placements == (Shard(0),)
        assert_whole(product, expected, 0.01)
    with pytest.raises(ValueError, match=r"cannot divide input \[7, 1024\]"):
        ops.npu_all_gather_base_mm(spread(x[:7], mesh, Shard(0)), factors[1], name, size)
    with pytest.raises(ValueError, match="world_size ranks"):
        ops.npu_all_gather_base_mm(*factors, name, 2)
