"""Split groups, and the parts of torch_npu.distributed that adapt PyTorch's own."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh

from distributed.ranks import PATIENCE, Ranks, on_every_rank
from portable.launch import free_port
from support import ANYPU, run, since


def join_with_a_device(folder):
    rank = torch.npu.current_device()
    store, device = f"file://{folder}/store", torch.device("npu", rank)
    timeout = timedelta(seconds=PATIENCE / 2)
    dist.init_process_group("hccl", store, timeout, world_size=4, rank=rank, device_id=device)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with Ranks(4, npu={}) as ranks:
        ranks.run(join_with_a_device, tmp_path_factory.mktemp("job"))
        yield ranks
        ranks.run(dist.destroy_process_group)
        assert ranks.exit_statuses() == [0] * 4


def ranks_in(group):
    bits = torch.tensor([1 << dist.get_rank()], device="npu")
    dist.all_reduce(bits, group=group)
    return [rank for rank in range(4) if bits.item() >> rank & 1]


@on_every_rank
def test_a_mesh_over_a_group_that_has_a_device(rank, size):
    mesh = init_device_mesh("npu", (2, 2), mesh_dim_names=("outer", "inner"))
    assert ranks_in(mesh.get_group("outer")) == [rank % 2, rank % 2 + 2]
    assert ranks_in(mesh.get_group("inner")) == [rank // 2 * 2, rank // 2 * 2 + 1]
    some = dist.new_group([1, 2])
    assert rank in (0, 3) or ranks_in(some) == [1, 2]


@since("2.11", "split_group on any accelerator")
@on_every_rank
def test_a_split_of_a_split(rank, size):
    three = dist.split_group(split_ranks=[[0, 2, 3]])
    if rank == 1:
        assert three in (None, dist.GroupMember.NON_GROUP_MEMBER)
        return
    assert ranks_in(three) == [0, 2, 3]
    part = dist.split_group(three, [[0], [1, 2]])
    assert ranks_in(part) == dist.get_process_group_ranks(part) == ([2, 3] if rank else [0])


@since("2.10", "the vendor's context parallelism")
@on_every_rank
def test_context_parallel_attention(rank, size):
    from torch.distributed.tensor.experimental._attention import context_parallel_unshard

    from torch_npu.distributed.tensor.experimental import context_parallel

    torch.manual_seed(0)
    whole = [torch.randn(2, 2, 16, 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    y = F.scaled_dot_product_attention(*whole, is_causal=True)
    expected = y, *torch.autograd.grad(y.sin().sum(), whole)

    mesh, parts = init_device_mesh("npu", (size,)), [x.detach().float().npu() for x in whole]
    with context_parallel(mesh, buffers=parts, buffer_seq_dims=[2] * 3, no_restore_buffers=set(parts)):
        y = F.scaled_dot_product_attention(*(x.requires_grad_() for x in parts), is_causal=True)
        found = y.detach(), *torch.autograd.grad(y.sin().sum(), parts)
        assert y.size(2) == 16 // size
        found = context_parallel_unshard(mesh, list(found), [2] * 4)
    for mine, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(mine.cpu(), theirs.float(), rtol=1e-4, atol=1e-5)


@on_every_rank
def test_the_vendors_fully_shard(rank, size):
    from torch_npu.distributed.fsdp import fully_shard

    layer = fully_shard(torch.nn.Linear(2, 8).npu())
    layer(torch.full((1, 2), float(rank), device="npu")).sum().backward()
    assert layer.weight.grad.to_local().tolist() == [[1.5, 1.5]] * 2


def test_the_vendors_pipeline():
    from torch.distributed.pipelining import SplitPoint

    from torch_npu.distributed.pipelining import pipeline

    model, x = (
        torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)).npu(),
        torch.randn(3, 4).npu(),
    )
    pipe = pipeline(model, (x,), split_spec={"1": SplitPoint.BEGINNING})
    torch.testing.assert_close(pipe.get_stage_module(1)(pipe.get_stage_module(0)(x)), model(x))
    with pytest.raises(RuntimeError, match="ERR00007"):
        pipeline(model, (x,), mode="fx")


def test_torch_npu_run(tmp_path):
    from torch_npu.distributed.run import parse_args

    script = tmp_path / "job.py"
    script.write_text(
        "import os, torch, torch.distributed as dist\n"
        "torch.npu.set_device(int(os.environ['LOCAL_RANK']))\n"
        "dist.init_process_group('hccl')\n"
        "dist.all_reduce(x := torch.ones(1).npu())\n"
        "os.write(1, f'ranks: {x.item()}\\n'.encode())\n"  # One write, since the ranks share a pipe.
    )
    options = [
        "--nproc_per_node=2",
        f"--master_port={free_port()}",
        "--enable_tiered_parallel_tcpstore=true",
        str(script),
    ]
    assert parse_args(options).enable_tiered_parallel_tcpstore == "true"
    assert run(ANYPU, "run", "--devices", 2, "torch_npu_run", *options).stdout == 2 * "ranks: 2.0\n"
