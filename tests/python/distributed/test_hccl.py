"""What is particular to `hccl` and `lccl`: streams, the chip's rules, and the vendor's additions."""

import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from anypu._native import C
from distributed import reference
from distributed.ranks import Ranks, join, joined, on_every_rank
from portable.launch import free_port


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    yield from joined(2, "cpu:gloo,npu:hccl", tmp_path_factory)


def ones(*sizes, dtype=torch.float32):
    return torch.ones(*sizes, dtype=dtype, device="npu")


@on_every_rank
def test_waiting_holds_the_stream_and_not_the_host(rank, size):
    tensor = ones(4)
    if rank == 1:
        dist.barrier()  # On Gloo, so rank 1 calls only once rank 0 has got past its wait.
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    doubled = tensor + tensor
    if rank == 0:
        assert not work.is_completed()
        assert not torch.npu.current_stream().query()
        dist.barrier()
    assert doubled.tolist() == [4] * 4


@on_every_rank
def test_calls_on_different_streams_keep_their_order_and_never_hold_the_host(rank, size):
    tensors = [ones(count) for count in (1, 2, 3, 4)]
    streams = [torch.npu.Stream() for _ in tensors]
    torch.npu.synchronize()
    if rank == 1:
        dist.barrier()
    for index, (tensor, stream) in enumerate(zip(tensors, streams, strict=True)):
        with torch.npu.stream(stream):
            torch.npu._sleep(20_000_000 if (index, rank) == (0, 1) else 0)
            if work := dist.all_reduce(tensor, async_op=index == 2):
                work.wait()
    if rank == 0:
        assert not any(stream.query() for stream in streams)
        dist.barrier()
    torch.npu.synchronize()
    assert torch.cat(tensors).tolist() == [2] * 10


@on_every_rank
def test_gather_has_the_vendors_limits(rank, size):
    gathered = [ones(1), ones(2)] if rank == 1 else None
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        dist.gather(ones(rank + 1) * (rank + 5), gathered, dst=1)
    assert any("as an all-gather" in str(each.message) for each in warned) == (rank == 1)
    assert rank == 0 or [part.tolist() for part in gathered] == [[5], [6, 6]]
    with pytest.raises(TypeError, match="group_dst"):
        dist.gather(ones(1), group_dst=0)
    with pytest.raises(TypeError, match="group_dst"):
        dist.gather_object(rank, group=dist.new_group(backend="hccl"), group_dst=0)
    dist.gather(torch.ones(1), [torch.ones(1), torch.ones(1)] if rank == 0 else None, group_dst=0)


@on_every_rank
def test_the_backward_of_all_gather_sums(rank, size):
    from torch.distributed.nn.functional import _all_gather_base

    part = ones(1, 2).requires_grad_()
    weights = torch.tensor([[1.0, 2], [3, 4]]).npu() * (rank + 1)
    (_all_gather_base(ones(2, 2), part) * weights).sum().backward()
    assert part.grad.tolist() == [[[3, 6]], [[9, 12]]][rank]


@on_every_rank
def test_memory_is_not_reused_while_a_collective_needs_it(rank, size):
    output = ones(2, 1000)
    if rank == 1:
        dist.barrier()
    first = dist.all_reduce(ones(1), async_op=True)
    work = dist.all_gather_into_tensor(output, ones(1000) * 5, async_op=True)
    others = [ones(1000) for _ in range(8)]
    if rank == 0:
        torch.npu.current_stream().synchronize()
        dist.barrier()
    assert first.wait() and work.wait() and others
    assert output.unique().tolist() == [5]


@on_every_rank
def test_the_chips_refusals(rank, size):
    for code, call in [
        ("ERR02007", lambda: dist.all_reduce(ones(2, dtype=torch.float64))),
        ("ERR02007", lambda: dist.all_reduce(ones(2, dtype=torch.int32), ReduceOp.BOR)),
        ("ERR02007", lambda: dist.reduce_scatter_tensor(*ones(3, dtype=torch.uint8).split([1, 2]))),
        ("ERR02007", lambda: dist.recv(ones(2))),
        ("ERR02002", lambda: dist.all_reduce(ones(2, 2).t())),
        (
            "No backend type associated",
            lambda: dist.all_reduce(ones(2), group=dist.new_group(backend="gloo")),
        ),
    ]:
        with pytest.raises(RuntimeError, match=code):
            call()


@on_every_rank
def test_types_that_are_moved_or_widened(rank, size):
    precise = torch.tensor([rank + 2**-40], dtype=torch.float64).npu()
    flags = torch.tensor([rank == 0, True, False]).npu()
    dist.broadcast(precise, 1)
    dist.all_reduce(flags)
    assert (precise.item(), flags.tolist()) == (1 + 2**-40, [True, True, False])


@on_every_rank
def test_a_batch_has_one_work(rank, size):
    received = ones(3)
    batch = [dist.P2POp(dist.isend, received * rank, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    (work,) = dist.batch_isend_irecv(batch)
    work.wait()
    assert received.tolist() == [1 - rank] * 3


@on_every_rank
def test_lccl_offers_less(rank, size):
    group, tensor = dist.new_group(backend="lccl"), ones(2)
    dist.all_reduce(tensor, group=group)
    assert tensor.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="ERR02007"):
        dist.all_reduce(tensor, ReduceOp.AVG, group)
    with pytest.raises(RuntimeError, match="ERR02007"):
        dist.all_to_all_single(tensor, ones(2), group=group)
    assert dist.is_hccl_available()
    assert dist.get_default_backend_for_device("npu") == "hccl"


@on_every_rank
def test_shm_and_hccl_in_one_group(rank, size):
    group = dist.new_group(backend="cpu:shm,npu:hccl")
    for tensor in (torch.ones(1), ones(1)):
        dist.all_reduce(tensor, group=group)
        assert tensor.item() == 2


@on_every_rank
def test_collectives_run_behind_the_work_of_their_stream(rank, size):
    group, device = dist.new_group(backend="hccl"), ones(1).device
    backend = group._get_backend(device)
    own = torch.npu.current_stream()
    stream = torch.npu.Stream(
        stream_id=backend.get_coll_stream_id(device), device_index=device.index, device_type=own.device_type
    )
    tensor = ones(2)
    stream.wait_stream(own)
    with torch.npu.stream(stream):
        torch.npu._sleep(50_000_000)
        tensor.mul_(3)
    dist.all_reduce(tensor, group=group)
    assert stream != own and tensor.tolist() == [6, 6]
    with pytest.raises(RuntimeError, match="ERR02007"):
        backend.get_p2p_stream_id(device, 1 - rank, 0)


@on_every_rank
def test_reduce_scatter_cuts_a_list_by_the_size_of_its_output(rank, size):
    part, whole = ones(2), torch.arange(6.0, device="npu") * (rank + 1)
    for count in (1, 2, 3):
        dist.reduce_scatter(part.zero_(), list(whole.chunk(count)))
        assert part.tolist() == [6 * rank, 6 * rank + 3]
    with pytest.raises(RuntimeError, match="expected a list of 2 tensors"):
        dist.reduce_scatter(part, [ones(3)])


def test_a_group_is_made_with_a_timeout():
    group = C.distributed.ProcessGroupHCCL(dist.HashStore(), 0, 1, timeout=timedelta(seconds=7))
    assert group.options._timeout == timedelta(seconds=7)


@on_every_rank
def test_uneven_collectives(rank, size):
    from torch_npu.distributed import all_gather_into_tensor_uneven, reduce_scatter_tensor_uneven

    whole, part = ones(3, 2), ones(rank + 1, 2) * (rank + 3)
    all_gather_into_tensor_uneven(whole, part, [1, 2])
    reduce_scatter_tensor_uneven(part, whole, [1, 2], async_op=True).wait()
    assert whole[:, 0].tolist() == [3, 4, 4]
    assert part.tolist() == [[6 + 2 * rank] * 2] * (rank + 1)
    with pytest.raises(RuntimeError, match="do not divide 3 rows"):
        all_gather_into_tensor_uneven(whole, part)
    with pytest.warns(UserWarning, match="npu tensors only"):
        assert all_gather_into_tensor_uneven(whole.cpu(), part.cpu()) is None


@on_every_rank
def test_options_and_the_communicators_name(rank, size):
    import torch_npu

    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 300, "group_name": "experts"}
    options.is_high_priority_stream = True
    named = dist.new_group(pg_options=options)._get_backend(torch.device("npu"))
    assert named.get_hccl_comm_name(rank) == "experts"
    assert named.options.hccl_config["hccl_buffer_size"] == 300
    assert not named.options.is_high_priority_stream
    plain = dist.new_group(backend="hccl", pg_options=object())
    assert plain._get_backend(torch.device("npu")).get_hccl_comm_name(rank) == plain.group_name


@on_every_rank
def test_a_failed_group_stays_failed_until_it_is_rebuilt(rank, size):
    group, tensor = dist.new_group(backend="hccl"), ones(2)
    dist.all_reduce(ones(1 + rank), group=group)
    with pytest.raises(RuntimeError, match="ranks disagree"):
        torch.npu.synchronize()
    with pytest.raises(dist.DistBackendError, match=r"(?s)ranks disagree.*ERR02200"):
        dist.all_reduce(tensor, group=group)
    assert dist.reinit_process_group(group) is group
    dist.all_reduce(tensor, group=group)
    assert tensor.tolist() == [2, 2]


@on_every_rank
def test_symmetric_memory(rank, size):
    import torch.distributed._symmetric_memory as symmetric

    tensor = symmetric.empty(8, device="npu").fill_(rank)
    handle = symmetric.rendezvous(tensor, dist.group.WORLD)
    assert (handle.rank, handle.world_size, handle.buffer_size) == (rank, size, 32)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [1] * 8
    with pytest.raises(RuntimeError, match="ERR02007"):
        handle.barrier()
    if C.npu.memory_is_on_host():
        dist.barrier()
        handle.get_buffer(1 - rank, (2, 2), torch.float32, 4).fill_(10 + rank)
        torch.npu.synchronize()
        dist.barrier()
        assert tensor.tolist() == [1] * 4 + [11 - rank] * 4
    with pytest.raises(RuntimeError, match="from 4 to 8 bytes"):
        symmetric.rendezvous(symmetric.empty(1 + rank, device="npu"), dist.group.WORLD)


def reduce_beyond_the_default_chip(strided):
    tensor = torch.ones(2, 2, dtype=torch.float64).npu()
    dist.all_reduce(tensor[:, 1] if strided else tensor[1])
    return tensor.tolist()


@pytest.mark.parametrize(
    ("chip", "expected"), [("Ascend950", [[1, 1], [2, 2]]), ("generic", [[1, 2], [1, 2]])]
)
def test_other_chips_allow_more(chip, expected, tmp_path):
    with Ranks(2, npu={"chip": chip}) as ranks:
        ranks.run(join, None, tmp_path)
        assert ranks.run(reduce_beyond_the_default_chip, chip == "generic") == [expected] * 2


def forget_to_wait():
    for operation in reference.OPERATIONS:
        reference.check(operation, range(4))
    tensor = ones(4)
    dist.all_reduce(tensor, async_op=True)
    with pytest.raises(RuntimeError, match="all_reduce"):
        tensor + 1


def test_the_sanitizer_finds_a_missing_wait_and_nothing_else(tmp_path):
    with Ranks(2, npu={"sanitize": True, "shuffle": 3}) as ranks:
        ranks.run(join, "hccl", tmp_path)
        ranks.run(forget_to_wait)


def use_parallel_store(port):
    from torch_npu.distributed import ParallelStore

    dist.init_process_group("hccl", f"parallel://127.0.0.1:{port}")
    store, rank = ParallelStore(port=port, timeout=timedelta(seconds=60)), dist.get_rank()
    store.set(str(rank), f"from {rank}")
    value = store.get(str(1 - rank))
    dist.barrier()
    return value


def test_parallel_store():
    with Ranks(2, npu={}) as ranks:
        assert ranks.run(use_parallel_store, free_port()) == [b"from 1", b"from 0"]


@on_every_rank
def test_the_vendors_premultiplied_sum(rank, size):
    import torch_npu

    tensor = ones(3)
    dist.all_reduce(tensor, torch_npu.distributed._make_hccl_premul_sum(rank + 0.5))
    assert tensor.tolist() == [2] * 3
