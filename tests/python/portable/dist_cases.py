"""What must hold on every back end, device and number of ranks. Every rank runs every case."""

import math
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as c10d

from anypu import device, device_count, device_index, dist

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

rank = size = shared = helper = None


def set_up(kind, folder, backend):
    global rank, size, shared, helper
    from anypu.compat import llamafactory

    dist.init(backend, timeout=timedelta(minutes=2))
    rank, size, shared, helper = c10d.get_rank(), c10d.get_world_size(), folder, llamafactory


def same(got, wanted):
    assert type(got) is type(wanted) and got == wanted, (got, wanted)


def values_of(member, dtype, shape):
    """Every rank can make every rank's values."""
    generator = torch.Generator().manual_seed(member)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(
            shape, generator=generator, dtype=torch.complex128 if dtype.is_complex else torch.float64
        ).to(dtype)
    low = -40 if dtype.is_signed else 0
    return torch.randint(low, 2 if dtype == torch.bool else 40, shape, generator=generator).to(dtype)


def case_place(kind):
    assert (dist.rank(), dist.world_size(), dist.local_rank(), dist.local_world_size()) == (rank, size) * 2
    assert device_index() == (rank if device_count() > 1 else 0)
    dist.init()
    dist.barrier()


def case_reductions_match_float64(kind):
    for dtype in [torch.bool, *INTEGERS, *FLOATS]:
        for shape in [(), (0, 3), (7, 5)]:
            everyone = torch.stack([values_of(member, dtype, shape) for member in range(size)]).double()
            mine = values_of(rank, dtype, shape).to(device())
            for op, reference in [
                ("sum", torch.sum),
                ("mean", torch.mean),
                ("max", torch.amax),
                ("min", torch.amin),
            ]:
                wanted = dtype
                if op == "mean" and not dtype.is_floating_point:
                    wanted = torch.float64
                elif op == "sum" and dtype == torch.bool:
                    wanted = torch.int64
                result = dist.all_reduce(mine, op, check=bool(shape))
                assert result.device == mine.device
                tight = {"rtol": 1e-14, "atol": 1e-14} if wanted == torch.float64 else {}
                torch.testing.assert_close(result.cpu(), reference(everyone, 0).to(wanted), **tight)
            assert torch.equal(mine.cpu(), values_of(rank, dtype, shape))


def case_gather_and_broadcast_move_every_dtype(kind):
    for dtype in [torch.bool, torch.int16, torch.int64, torch.uint16, torch.complex64, *FLOATS]:
        for shape in [(), (0,), (2, 0), (1, 1), (3, 2)]:
            everyone = torch.stack([values_of(member, dtype, shape) for member in range(size)])
            mine = values_of(rank, dtype, shape).to(device())
            for result, wanted in [
                (dist.all_gather(mine), everyone),
                (dist.broadcast(mine, size - 1), everyone[-1]),
            ]:
                assert (result.device, result.dtype, result.shape) == (mine.device, dtype, wanted.shape)
                assert result.cpu().tolist() == wanted.tolist()


def case_python_numbers_are_exact(kind):
    same(dist.broadcast(123456789 if rank == 0 else 0.0), 123456789)
    same(dist.broadcast(2**64 - 1 if rank == 0 else 0), 2**64 - 1)
    same(dist.all_reduce(16777217, "sum"), 16777217 * size)
    same(dist.all_reduce(1766626912.5 - rank, " MAX "), 1766626912.5)
    same(dist.all_reduce(rank + 1), (size + 1) / 2)
    same(dist.all_reduce(True, c10d.ReduceOp.SUM), size)
    same(dist.all_reduce(rank > 0, "min"), False)
    same(dist.all_reduce(1j, "sum"), size * 1j)
    same(repr(dist.broadcast([5])), "[5]")
    same(dist.all_gather([rank, 2]), [[member, 2] for member in range(size)])


def case_python_numbers_agree_on_a_type(kind):
    for check in (True, False):
        same(dist.all_reduce(1.0 if rank == 0 else 0, "sum", check=check), 1.0)
    if size > 1:
        with pytest.raises(ValueError, match="does not fit"):
            dist.all_reduce(2**62, "sum")


def case_arrays_keep_value_and_dtype(kind):
    for value in (np.array([2**53 + 1]), np.array([1766626912.5]), np.array([2**64 - 1], np.uint64)):
        mine = value if rank == size - 1 else np.ones_like(value)
        mine.flags.writeable = False
        result = dist.all_reduce(mine, "max")
        assert result.dtype == value.dtype and result.tolist() == value.tolist()
    frozen = np.arange(4, dtype=">f4")[::-1]
    frozen.flags.writeable = False
    assert dist.all_reduce(frozen, "sum").tolist() == [3 * size, 2 * size, size, 0]
    assert frozen.tolist() == [3, 2, 1, 0]
    same(dist.all_reduce(np.float32(2)), np.float32(2))
    assert isinstance(dist.broadcast(np.array(2)), np.ndarray)


def case_views(kind):
    matrix = torch.arange(6.0).reshape(3, 2).to(device())
    assert dist.all_reduce(matrix[:, 0], "sum").tolist() == [0, 2 * size, 4 * size]
    assert dist.all_gather(matrix[:1, 1]).tolist() == [[1]] * size
    assert dist.broadcast(matrix.T).tolist() == matrix.T.tolist()
    assert dist.all_reduce(torch.tensor([1 + 2j]).to(device()).conj()).tolist() == [1 - 2j]
    assert not dist.all_reduce(matrix.clone().requires_grad_()).requires_grad
    column = matrix[:, 1]
    assert helper.all_reduce(column, helper.ReduceOp.SUM) is column
    assert matrix.tolist() == [[0, size], [2, 3 * size], [4, 5 * size]]


def case_a_mean_does_not_overflow(kind):
    assert dist.all_reduce(torch.tensor(30000, dtype=torch.float16).to(device())).item() == 30000
    for dtype in FLOATS:
        large = torch.tensor(torch.finfo(dtype).max * 0.75, dtype=dtype)
        torch.testing.assert_close(dist.all_reduce(large.to(device())).cpu(), large)
    same(dist.all_reduce(2**62), float(2**62))


def case_nan_wins_from_any_rank(kind):
    for dtype in FLOATS:
        mine = torch.tensor([-math.inf, math.inf] + [float(rank)] * size, dtype=dtype)
        mine[2 + rank] = -math.nan if rank % 2 else math.nan
        for op in ("max", "min"):
            result = dist.all_reduce(mine.to(device()), op).cpu()
            assert result[:2].tolist() == [-math.inf, math.inf] and result[2:].isnan().all()


def case_objects(kind):
    assert dist.all_gather_object({"text": "é" * 1000 * rank}) == [
        {"text": "é" * 1000 * r} for r in range(size)
    ]
    assert dist.broadcast_object(2**100 if rank == size - 1 else (lambda: "not sent"), src=size - 1) == 2**100


def case_sub_group(kind):
    members = list(range(size))[1:] or [0]
    group = c10d.new_group(members)
    x = torch.tensor(float(rank)).to(device())
    if rank in members:
        assert dist.all_gather(x, group).tolist() == members
        assert dist.all_reduce(x, group=group).item() == sum(members) / len(members)
        assert dist.broadcast(x, group=group).item() == members[0]
        assert dist.broadcast(x, members[-1], group).item() == members[-1]
        assert helper.broadcast(x.clone(), group=group).item() == members[0]
        with pytest.raises(ValueError, match="src is 7"):
            dist.broadcast(x, 7, group)
        if len(members) > 1:
            with pytest.raises(RuntimeError, match=r"\[1\] on rank 1; \[2\] on rank 2"):
                dist.all_gather([0] * rank, group)
    else:
        for collective in (dist.all_reduce, dist.all_gather, dist.broadcast, dist.all_gather_object):
            with pytest.raises(ValueError, match="not in"):
                collective(x, group=group)


def case_disagreement_is_one_error_everywhere(kind):
    odd = rank == size - 1
    x = torch.ones(2).to(device())
    others = "rank 0" if size == 2 else "ranks 0, 1"
    for call, common, different in [
        (lambda: dist.all_reduce(x[:1] if odd else x), "shape ([2]", "[1]"),
        (lambda: dist.all_gather(x.int() if odd else x), "dtype (float32", "int32"),
        (lambda: dist.all_reduce(x, "max" if odd else "sum"), "operation (sum", "max"),
        (lambda: dist.broadcast(x, int(odd)), "source (0", "1"),
        (lambda: dist.barrier() if odd else dist.all_gather(x), "collective (all_gather", "barrier"),
    ][: 5 * (size > 1)]:
        with pytest.raises(RuntimeError) as raised:
            call()
        assert (
            str(raised.value)
            == f"dist: the ranks disagree about the {common} on {others}; {different} on rank {size - 1})"
        )
    assert dist.all_reduce(x, "sum").tolist() == [size, size]


def case_one_bad_argument_fails_every_rank(kind):
    for collective, bad in [
        (dist.all_reduce, "text"),
        (dist.all_gather, 2**70),
        (dist.all_gather, [[1], [2, 3]]),
        (dist.broadcast, torch.ones(2).to_sparse()),
        (dist.all_gather_object, (x for x in ())),
        (dist.broadcast_object, (x for x in ())),
    ]:
        own = pytest.raises((TypeError, ValueError))
        with own if rank == 0 else pytest.raises(RuntimeError, match="unusable argument on rank 0"):
            collective(bad if rank == 0 else 1)
    with pytest.raises(ValueError, match="sum, mean, max or min"):
        dist.all_reduce(1, "median")


def case_llamafactory(kind):
    counts = torch.tensor([rank + 1]).to(device())
    with pytest.raises(TypeError, match="cannot hold a mean"):
        helper.all_reduce(counts)
    assert helper.all_gather(counts).tolist() == [[member + 1] for member in range(size)]
    assert helper.broadcast(counts, src=size - 1) is counts and counts.item() == size
    same(helper.operate_tensorlike(helper.all_reduce, rank + 1), (size + 1) / 2)
    same(helper.operate_tensorlike(helper.all_reduce, 0 if rank else 1.0, op=helper.ReduceOp.SUM), 1.0)
    same(helper.operate_tensorlike(helper.broadcast, 123456789 + rank, src=0), 123456789)


def case_main_process_goes_first(kind):
    for local_only in (True, False):
        marker = shared / f"first-{local_only}"
        with dist.main_process_first(local_only):
            assert marker.exists() == (rank != 0)
            if rank == 0:
                time.sleep(0.2)
            with dist.main_process_first():
                marker.touch()


def case_main_process_raises(kind):
    theirs = pytest.raises(RuntimeError, match="rank 0 failed: KeyError: 'no data'")
    with pytest.raises(KeyError) if rank == 0 else theirs, dist.main_process_first():
        raise KeyError("no data")
    assert dist.all_reduce(1, "sum") == size


def case_collective_inside_main_process_first(kind):
    with pytest.raises(RuntimeError, match="inside main_process_first"), dist.main_process_first():
        dist.barrier()


def case_shutdown_and_start_again(kind):
    backend = c10d.get_backend()
    dist.shutdown()
    dist.shutdown()
    if size > 1:
        with pytest.raises(RuntimeError, match=r"Call dist\.init"):
            dist.all_reduce(1)
    dist.init(backend.upper(), timeout=120)
    assert dist.all_gather(rank) == list(range(size))
