"""Each way to train on four npu devices must end with the weights of one CPU process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from distributed.ranks import joined, on_every_rank
from support import blocked_stream


@pytest.fixture(scope="module", params=[{}, {"sanitize": True, "shuffle": 1}], ids=["plain", "checked"])
def job(request, tmp_path_factory):
    yield from joined(4, "cpu:gloo,npu:hccl", tmp_path_factory, **request.param)


def make_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 10), nn.LayerNorm(10))


def make_convolution():
    torch.manual_seed(0)
    layers = [nn.Unflatten(1, (2, 5)), nn.Conv1d(2, 2, 3, padding=1, bias=False), nn.BatchNorm1d(2)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten())


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, device, share=slice(None), steps=range(4), optimizer=None):
    """`share` selects this rank's rows of each batch of 16."""
    optimizer = optimizer or make_optimizer(model)
    for step in steps:
        inputs, targets = torch.randn(2, 16, 10, generator=torch.Generator().manual_seed(step))[:, share]
        nn.functional.mse_loss(model(inputs.to(device)), targets.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_trained(model, make=make_mlp):
    state = model.state_dict()
    whole = {
        name: value.npu().full_tensor() if hasattr(value, "full_tensor") else value
        for name, value in state.items()
    }
    torch.testing.assert_close(whole, train(make(), "cpu").state_dict(), check_device=False)


def shard(model, **options):
    from torch.distributed.fsdp import fully_shard

    for module in (model[0], model[2], model):
        fully_shard(module, **options)
    return model


@on_every_rank
def test_ddp(rank, size):
    model = make_mlp().npu()
    ddp = nn.parallel.DistributedDataParallel(model, [rank], bucket_cap_mb=0.001, find_unused_parameters=True)
    train(ddp, "npu", slice(rank, None, size))
    assert_trained(model)


@on_every_rank
def test_ddp_logs_the_devices_times_and_never_waits_for_them(rank, size):
    ddp, x = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).npu()), torch.ones(4, device="npu")
    for _ in range(3):
        ddp(x).sum().backward()
        torch.npu.synchronize()
    assert ddp._get_ddp_logging_data()["avg_backward_compute_time"] > 0
    with blocked_stream():
        for _ in range(2):
            ddp(x).sum().backward()


@on_every_rank
def test_sync_batch_norm(rank, size):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(make_convolution()).npu()
    train(nn.parallel.DistributedDataParallel(model), "npu", slice(rank, None, size))
    assert_trained(model, make_convolution)


@on_every_rank
def test_sync_batch_norm_with_uneven_batches_in_half_precision(rank, size):
    whole = torch.randn(6, 3, 4, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    weights, mine = torch.linspace(-1, 2, 72).view(6, 3, 4), slice(*[0, 1, 3, 4, 6][rank : rank + 2])
    expected = nn.BatchNorm1d(3)(whole.float())
    (expected * weights).sum().backward()
    part = whole.detach()[mine].npu().requires_grad_()
    actual = nn.SyncBatchNorm(3).npu()(part)
    (actual * weights[mine].npu()).sum().backward()
    torch.testing.assert_close(actual.cpu(), expected[mine].bfloat16())
    torch.testing.assert_close(part.grad.cpu(), whole.grad[mine], atol=0.02, rtol=0.02)


@on_every_rank
def test_fsdp(rank, size):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy([nn.Linear])
    model = FullyShardedDataParallel(make_mlp(), auto_wrap_policy=policy, device_id=torch.device("npu", rank))
    assert_trained(train(model, "npu", slice(rank, None, size)))


@on_every_rank
def test_fsdp2(rank, size):
    assert_trained(train(shard(make_mlp()), "npu", slice(rank, None, size)))


@on_every_rank
def test_fsdp2_with_cpu_offload(rank, size):
    from torch.distributed.fsdp import CPUOffloadPolicy

    model = train(shard(make_mlp(), offload_policy=CPUOffloadPolicy()), "npu", slice(rank, None, size))
    assert model[0].weight.device.type == "cpu"
    assert_trained(model)


@on_every_rank
def test_tensor_parallelism_on_a_mesh(rank, size):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.init_device_mesh("npu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(
        make_mlp().npu(), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    shard(model, mesh=mesh["data"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    assert_trained(train(model, "npu", slice(rank // 2, None, 2), optimizer=optimizer))


def resume_from_a_checkpoint(folder):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state_of(model, optimizer):
        return dict(
            zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True)
        )

    share = slice(dist.get_rank(), None, 4)
    before = shard(make_mlp())
    optimizer = make_optimizer(before)
    train(before, "npu", share, range(2), optimizer)
    checkpoint.save(state_of(before, optimizer), checkpoint_id=folder)

    after = shard(make_mlp(), mesh=dist.init_device_mesh("npu", (2, 2), mesh_dim_names=("copies", "shards")))
    optimizer = make_optimizer(after)
    state = state_of(after, optimizer)
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(after, optimizer, **state)
    assert_trained(train(after, "npu", share, range(2, 4), optimizer))


def test_a_checkpoint_resumes_under_another_sharding(job, tmp_path):
    job.run(resume_from_a_checkpoint, tmp_path)
