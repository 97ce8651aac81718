"""How `hccl` meets the device's streams: transfers, graphs, failures and memory that is freed early."""

import pytest
import torch
import torch.distributed as dist

from distributed.ranks import Ranks, join, on_every_rank

# More than fits between two ranks at once, so a send ends only with its receive.
LARGE = 1 << 18


@pytest.fixture(scope="module", params=[{}, {"sanitize": True, "shuffle": 5}], ids=["plain", "checked"])
def job(request, tmp_path_factory):
    with Ranks(3, npu=request.param) as ranks:
        ranks.run(join, "cpu:gloo,npu:hccl", tmp_path_factory.mktemp("job"), 60)
        yield ranks
        ranks.run(dist.destroy_process_group)
        assert ranks.exit_statuses() == [0] * 3


def filled(count, value):
    return torch.full((count,), float(value), device="npu")


def captured(function):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        function()
    return graph


def meet_on_the_host():
    dist.all_reduce(torch.zeros(1))


@on_every_rank
def test_a_dropped_send_holds_up_no_other_transfer(rank, size):
    right, left = (rank + 1) % size, (rank - 1) % size
    from_left, from_right = filled(LARGE, -1), filled(LARGE, -1)
    dist.isend(filled(LARGE, rank), right)
    dist.isend(filled(LARGE, rank + 10), left)
    dist.recv(from_right, right)
    dist.recv(from_left, left)
    assert (from_left.unique().tolist(), from_right.unique().tolist()) == ([left], [right + 10])
    torch.npu.synchronize()


@on_every_rank
def test_receives_on_a_side_stream_hold_up_no_send(rank, size):
    token, arrived = filled(8, 5), [filled(8, -1), filled(8, -1)]
    torch.npu.synchronize()
    if rank == 0:
        with torch.npu.stream(torch.npu.Stream()):
            for part in arrived:
                dist.recv(part, 2)
        dist.send(token, 1)
    else:
        dist.recv(arrived[0], rank - 1)
        for _ in range(rank):
            dist.send(arrived[0], (rank + 1) % size)
    torch.npu.synchronize()
    assert arrived[0].tolist() == [5] * 8


@on_every_rank
def test_a_collective_and_a_transfer_do_not_wait_for_each_other(rank, size):
    total, message = filled(8, 1), filled(8, rank)
    if rank == 1:
        dist.recv(message, 0)
    work = dist.all_reduce(total, async_op=True)
    if rank == 0:
        dist.send(message, 1)
    work.wait()
    assert (total[0].item(), message[0].item()) == (size, [0, 0, 2][rank])


@on_every_rank
def test_no_stream_of_the_programs_carries_a_transfer(rank, size):
    arrived = filled(8, -1)
    if rank == 0:
        dist.irecv(arrived, 1)
        for _ in range(40):
            torch.npu.Stream().synchronize()
    meet_on_the_host()
    if rank == 1:
        dist.send(filled(8, 7), 0)
    torch.npu.synchronize()
    assert arrived[0].item() == (7 if rank == 0 else -1)


@on_every_rank
def test_messages_from_different_streams_keep_the_order_of_the_calls(rank, size):
    messages = [filled(8, value if rank == 0 else -1) for value in range(4)]
    torch.npu.synchronize()
    for index, message in enumerate(messages if rank < 2 else []):
        with torch.npu.stream(torch.npu.Stream()):
            torch.npu._sleep(10_000_000 if index == rank else 0)
            dist.send(message, 1) if rank == 0 else dist.recv(message, 0)
    torch.npu.synchronize()
    assert rank == 2 or [message[0].item() for message in messages] == [0, 1, 2, 3]


@on_every_rank
def test_the_future_of_a_batch_follows_all_its_parts(rank, size):
    right, left = (rank + 1) % size, (rank - 1) % size
    arrived = filled(LARGE, -1)
    batch = [dist.P2POp(dist.irecv, arrived, left), dist.P2POp(dist.isend, filled(LARGE, rank), right)]
    (work,) = dist.batch_isend_irecv(batch)
    work.get_future().wait()
    assert arrived.unique().tolist() == [left]
    torch.npu.synchronize()


@on_every_rank
def test_each_replay_of_a_transfer_moves_a_new_message(rank, size):
    right, left = (rank + 1) % size, (rank - 1) % size
    sent, arrived, other = filled(LARGE, 0), filled(LARGE, 0), filled(LARGE, 0)

    def pass_on():
        for work in [dist.isend(sent, right), dist.irecv(arrived, left)]:
            work.wait()
        arrived.mul_(2)

    graph = captured(pass_on)
    for step in range(3):
        sent.fill_(10 * step + rank)
        # A message outside the graph goes first, and is received first.
        earlier = [dist.isend(filled(LARGE, -step), right), dist.irecv(other, left)]
        graph.replay()
        for work in earlier:
            work.wait()
        assert (arrived.unique().tolist(), other.unique().tolist()) == ([2 * (10 * step + left)], [-step])


@on_every_rank
def test_a_transfer_that_no_replay_could_finish_is_refused(rank, size):
    message, peer, works = filled(8, 0), (rank + 1) % size, []
    graph = captured(lambda: works.append(dist.irecv(message, peer)))
    with pytest.raises(RuntimeError, match="nothing waited for its recv"):
        graph.replay()
    with pytest.raises(RuntimeError, match="waited for before the capture ends"):
        works[0].wait()

    def receive_on_a_side_stream():
        side = torch.npu.Stream()
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            dist.recv(message, peer)

    with pytest.raises(RuntimeError, match=r"recv cannot be captured.*the stream that began the capture"):
        captured(receive_on_a_side_stream)


@on_every_rank
def test_a_replayed_collective_keeps_the_groups_order(rank, size):
    before, inside, after = filled(1 << 20, 0), filled(1 << 19, 0), filled(8, 0)
    graph = captured(lambda: (dist.all_reduce(inside), dist.all_reduce(inside, async_op=True).wait()))
    side = torch.npu.Stream()
    for _ in range(5):
        before.fill_(1), inside.fill_(10), after.fill_(100)
        side.wait_stream(torch.npu.current_stream())
        first = dist.all_reduce(before, async_op=True)
        graph.replay()
        with torch.npu.stream(side):
            last = dist.all_reduce(after, async_op=True)
        first.wait(), last.wait()
        assert [x.unique().tolist() for x in (before, inside, after)] == [[3], [90], [300]]


def fail_on(rank, tensor):
    """Queues a kernel that fails on the device of that rank alone."""
    index = torch.full((1,), 10**6 if dist.get_rank() == rank else 0, device="npu")
    return tensor.index_select(0, index)


def calls_of(group, rank, size, x):
    right, left = (rank + 1) % size, (rank - 1) % size
    return {
        "blocking": lambda: dist.all_reduce(x, group=group),
        "asynchronous": lambda: dist.broadcast(x, 0, group=group, async_op=True).wait(),
        "barrier": lambda: dist.barrier(group),
        "ring": lambda: [
            work.wait()
            for work in [dist.isend(x, right, group), dist.irecv(torch.empty_like(x), left, group)]
        ],
        "replayed": captured(lambda: dist.all_reduce(x, group=group)).replay,
    }


@pytest.mark.host_only("a bad index ends the use of a GPU")
@on_every_rank
def test_a_call_behind_a_failure_fails_on_every_rank_with_the_cause(rank, size):
    x = filled(LARGE, 1)
    fail_on(None, x)
    for name in ["blocking", "asynchronous", "barrier", "ring", "replayed"]:
        group = dist.new_group(backend="hccl")
        call = calls_of(group, rank, size, x.clone())[name]
        meet_on_the_host()
        with pytest.raises(RuntimeError, match="index_select failed on the device") as raised:
            fail_on(1, x)
            call()
            # Two ranks of a ring can finish their part.
            dist.barrier(group)
            torch.npu.synchronize()
        assert rank == 1 or "rank 1 could not run its" in str(raised.value), name
        for _ in range(4):
            try:
                torch.npu.synchronize()
            except RuntimeError as error:
                assert "index_select" in str(error)
        with pytest.raises(dist.DistBackendError, match="rank 1 could not run its"):
            dist.all_reduce(x, group=group)
        meet_on_the_host()
        dist.destroy_process_group(group)


def free_after_reducing_on_a_side_stream(used_afterwards):
    side = torch.npu.Stream()
    gradient = torch.ones(4096, device="npu")
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        gradient.div_(2)
        dist.all_reduce(gradient)
        if used_afterwards:
            gradient.mul_(0.5)
    del gradient
    try:
        torch.zeros(4096, device="npu")
    except RuntimeError as error:
        return str(error)
    finally:
        torch.npu.synchronize()


def test_a_blocking_collective_protects_only_its_own_use_of_freed_memory(tmp_path):
    with Ranks(1, npu={"sanitize": True}) as ranks:
        ranks.run(join, "hccl", tmp_path)
        assert ranks.run(free_after_reducing_on_a_side_stream, False) == [None]
        [race] = ranks.run(free_after_reducing_on_a_side_stream, True)
    assert "Stream race" in race and "mul_" in race
