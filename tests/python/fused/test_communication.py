"""Operators that are collectives, on two ranks of the default chip."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist

from distributed.ranks import Ranks, join, joined, on_every_rank
from fused.checking import assert_near, on_npu
from fused.narrow import (
    assert_dynamic,
    assert_microscaled,
    assert_rounded,
    call,
    e4m3,
    integers,
    microscaled,
    scales,
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    yield from joined(2, "cpu:gloo,npu:hccl", tmp_path_factory)


def name_of(group):
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def all_reduced(x1, x2, group=None, **options):
    return torch.ops.npu.npu_mm_all_reduce_base(x1, x2, name_of(group or dist.group.WORLD), **options)


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype, device="npu")


@on_every_rank
def test_the_sum_over_ranks_counts_each_bias(rank, size):
    torch.manual_seed(0)
    for dtype, rows in ((torch.float16, (5,)), (torch.bfloat16, (2, 70)), (torch.float16, (0,))):
        shapes = (*rows, 33), (9, 33), (9,), (*rows, 9)
        x1, x2, bias, x3 = everyones = [torch.randn(size, *shape, dtype=dtype) for shape in shapes]
        mine = on_npu([x[rank] for x in everyones])
        result = all_reduced(mine[0], mine[1].T, bias=mine[2], x3=mine[3])
        assert result.dtype == dtype
        parts = (x1[r].double() @ x2[r].double().T + bias[r].double() + x3[r].double() for r in range(size))
        assert_near(result, sum(parts))


@on_every_rank
def test_it_keeps_its_place_among_collectives_and_never_holds_the_host(rank, size):
    before, after, x = ones(3), ones(5), ones(2, 2)
    torch.npu.synchronize()
    if rank == 1:
        dist.barrier()  # On Gloo, so rank 1 calls only once rank 0 has made all its calls.
    first = dist.all_reduce(before, async_op=True)
    with torch.npu.stream(torch.npu.Stream()):
        product = all_reduced(x, x)
    last = dist.all_reduce(after, async_op=True)
    if rank == 0:
        assert not last.is_completed()
        dist.barrier()
    first.wait(), last.wait()
    torch.npu.synchronize()
    assert (before.tolist(), product.tolist(), after.tolist()) == ([2] * 3, [[4, 4]] * 2, [2] * 5)


@on_every_rank
def test_a_replay_sums_again(rank, size):
    x, graph = ones(2, 2), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        product = all_reduced(x, x)
    for value in (1, 3):
        x.fill_(value + rank)
        graph.replay()
        assert product[0, 0].item() == 2 * value**2 + 2 * (value + 1) ** 2


@on_every_rank
def test_mistakes(rank, size):
    with pytest.raises(RuntimeError, match="no group has the communicator 'other'"):
        torch.ops.npu.npu_mm_all_reduce_base(ones(2, 2), ones(2, 2), "other")
    with pytest.raises(RuntimeError, match="2 or 3 dimensions"):
        all_reduced(ones(1, 1, 2, 2), ones(2, 2))
    # Ranks that disagree fail together, and only in that group.
    group = dist.new_group(backend="hccl")
    all_reduced(ones(2 + rank, 2), ones(2, 2), group)
    with pytest.raises(RuntimeError, match=r"(?s)npu_mm_all_reduce_base.*rank"):
        torch.npu.synchronize()
    assert all_reduced(ones(1, 1), ones(1, 1)).item() == 2


@on_every_rank
def test_a_name_ends_with_its_group(rank, size):
    group = dist.new_group(backend="hccl")
    name = name_of(group)
    assert all_reduced(ones(1, 1), ones(1, 1), group).item() == 2
    dist.destroy_process_group(group)
    del group
    with pytest.raises(RuntimeError, match="no group has the communicator"):
        torch.ops.npu.npu_mm_all_reduce_base(ones(1, 1), ones(1, 1), name)


def world():
    return name_of(dist.group.WORLD)


@on_every_rank
def test_quantized_sums_over_ranks(rank, size):
    torch.manual_seed(0)
    x, weight, bias = integers(size, 2, 3, 64), integers(size, 64, 8), integers(size, 8).int()
    scale, by_row = scales(size, 8, dtype=torch.bfloat16), scales(size, 6)
    options = {"bias": bias[rank], "dequant_scale": scale[rank], "pertoken_scale": by_row[rank]}
    found = call("npu_mm_all_reduce_base", x[rank], weight[rank], world(), **options)
    sums = x.double().flatten(1, 2) @ weight.double() + bias[:, None]
    assert found.dtype == torch.bfloat16
    assert_near(found, (sums * scale[:, None] * by_row[..., None]).sum(0).view(2, 3, 8))

    x, (scale, offset) = torch.randn(size, 3, 64).half(), scales(2, size, 2, 8, dtype=torch.float16)
    options = {"antiquant_scale": scale[rank], "antiquant_offset": offset[rank], "antiquant_group_size": 32}
    exact = (weight.double() + offset.repeat_interleave(32, 1)) * scale.repeat_interleave(32, 1)
    assert_near(
        call("npu_mm_all_reduce_base", x[rank], weight[rank], world(), **options), (x.double() @ exact).sum(0)
    )


@on_every_rank
def test_products_that_gather_or_scatter_rows(rank, size):
    torch.manual_seed(0)
    halves = torch.randn(size, 6, 256).half(), torch.randn(size, 5, 256).half().mT, None, None
    quantized = integers(size, 6, 256), integers(size, 256, 5), scales(size, 6, 1), scales(size, 1, 5)
    for x, weight, by_row, by_column in (halves, quantized):
        given, options = (x[rank], weight[rank], world(), size), {}
        left, right = x.double(), weight.double()
        if by_row is not None:
            options = {"x1_scale": by_row[rank], "x2_scale": by_column[rank], "comm_mode": "aiv"}
            left, right = left * by_row, right * by_column
        assert_near(
            call("npu_mm_reduce_scatter_base", *given, **options), (left @ right).sum(0).chunk(size)[rank]
        )
        product, gathered = call("npu_all_gather_base_mm", *given, **options)
        assert_near(product, left.flatten(0, 1) @ right[rank])
        assert gathered.equal(x.flatten(0, 1))
        assert call("npu_all_gather_base_mm", *given, gather_output=False, **options)[1].shape == (0,)

    (x, x_exponents, left), (weight, exponents, right) = microscaled(size, 4, 64), microscaled(size, 3, 64)
    options = {
        "x1_scale": x_exponents[rank],
        "x2_scale": exponents[rank].transpose(0, 1),
        "y_dtype": torch.float32,
    }
    found, _ = call("npu_quant_mm_reduce_scatter", x[rank], weight[rank].T, world(), size, **options)
    assert_near(found, (left @ right.mT).sum(0).chunk(size)[rank])
    with pytest.raises(RuntimeError, match="world_size is 4, but the group has 2 ranks"):
        call("npu_all_gather_base_mm", halves[0][0], halves[1][0], world(), 4)


def choices_for(tokens, experts=6, choices=2):
    return torch.rand(tokens, experts).argsort(1)[:, :choices].int()


def arrivals(rank, xs, ids, masks):
    """The rows that reach this rank's three experts, with their experts: by expert, sender and token."""
    pairs = [
        (x[token], expert)
        for expert in range(3 * rank, 3 * rank + 3)
        for x, chosen, mask in zip(xs, ids, masks, strict=True)
        for token, _ in ((chosen == expert) & mask.view(len(x), -1)).nonzero().tolist()
    ]
    return torch.stack([row for row, _ in pairs]), torch.tensor([expert for _, expert in pairs])


@on_every_rank
def test_tokens_go_to_their_experts_and_back(rank, size):
    for seed, version in enumerate(["", "_v2"] * 3):
        torch.manual_seed(seed)
        batches = (5, 7) if seed < 2 else (6, 6)
        xs, ids = [torch.randn(n, 32).half() for n in batches], [choices_for(n) for n in batches]
        masks = [
            torch.arange(n) < 7 - seed // 2 * 3 % 6 if seed < 4 else torch.rand(n, 2) < 0.7 for n in batches
        ]
        weights, shared = torch.rand(batches[rank], 2), torch.randn(batches[rank], 32).half()
        where = world(), size, rank, 6
        options = {"global_bs": 14} if seed < 2 else {"x_active_mask": masks[rank]}
        rows, _, places, counts, totals, *_ = call(
            "npu_moe_distribute_dispatch" + version, xs[rank], ids[rank], *where, **options
        )
        wanted, experts = arrivals(rank, xs, ids, masks)
        assert rows.shape == (4 * max(batches), 32) and rows[: len(wanted)].equal(wanted)
        assert counts.tolist() == (experts - 3 * rank).bincount(minlength=3).tolist()

        rows[: len(wanted)] *= 2 ** experts[:, None]
        rows[len(wanted) :] = torch.nan
        given = rows, ids[rank], places, totals, weights, *where
        found = call("npu_moe_distribute_combine" + version, *given, shared_expert_x=shared, **options)
        gains = (weights.double() * 2 ** ids[rank] * masks[rank].view(len(weights), -1)).sum(1, keepdim=True)
        assert_near(found, xs[rank] * gains + shared)


def dispatch_quantizes(rank, size):
    torch.manual_seed(0)
    xs, ids, smooth = (
        torch.randn(size, 5, 96).bfloat16(),
        [choices_for(5) for _ in range(size)],
        torch.rand(6, 96),
    )
    wanted, experts = arrivals(rank, xs, ids, [torch.ones(5, dtype=torch.bool)] * size)

    def dispatch(x=xs[rank], **options):
        given = x, ids[rank], world(), size, rank, 6
        rows, row_scales, _, ends, *_ = call(
            "npu_moe_distribute_dispatch_v2", *given, expert_token_nums_type=0, **options
        )
        return rows[: ends[-1]], row_scales[: ends[-1]]

    assert_dynamic(*dispatch(quant_mode=2), wanted.double())
    assert_dynamic(*dispatch(quant_mode=2, scales=smooth), wanted.double() * smooth[experts])
    if "950" not in torch.npu.get_device_name():
        with pytest.raises(RuntimeError, match="no kernel for float8"):
            dispatch(quant_mode=4, y_dtype=e4m3)
        with pytest.raises(RuntimeError, match="no quant_mode=1"):
            dispatch(quant_mode=1, scales=smooth)
        return
    for given, factors in (smooth, smooth[experts]), (smooth[0], smooth[0]), (smooth[0, :1], smooth[0, 0]):
        assert_rounded(dispatch(quant_mode=1, scales=given * 50)[0], wanted.double() * factors * 50)
    wide = wanted.double().repeat(1, 2) * torch.arange(192)
    values, steps = dispatch(
        xs[rank].repeat(1, 2), quant_mode=3, y_dtype=e4m3, scales=torch.arange(192.0).repeat(6, 1)
    )
    assert_dynamic(values[:, :128], steps[:, 0], wide[:, :128], 448)
    assert_dynamic(values[:, 128:], steps[:, 1], wide[:, 128:], 448)
    # Of three blocks one is ordinary, one is tiny and one holds zeros.
    sizes = torch.tensor([1, 2**-30, 0]).repeat_interleave(32).bfloat16()
    values, exponents = dispatch(xs[rank] * sizes, quant_mode=5, y_dtype=e4m3)
    exponents = exponents.view(torch.uint8)
    assert (exponents[:, 1] - 127.0).eq(math.ceil(math.log2(1e-4 / 448))).all() and not exponents[:, 2:].any()
    assert_microscaled(values[:, :32], exponents[:, None, ::2], wanted[:, :32].double(), rounds_up=True)
    values, exponents = dispatch(quant_mode=4, y_dtype=e4m3)
    assert_microscaled(values, exponents.view(-1, 2, 2), wanted.double())
    values, row_scales = dispatch(xs[rank].to(e4m3), scales=xs[rank, :, :2].float())
    assert values.float().equal(wanted.to(e4m3).float()) and row_scales.equal(wanted[:, :2].float())


@on_every_rank
def test_dispatch_quantizes(rank, size):
    dispatch_quantizes(rank, size)


def test_dispatch_quantizes_to_float8_on_a_950(tmp_path):
    with Ranks(2, npu={"chip": "950"}) as ranks:
        ranks.run(join, "hccl", tmp_path)
        ranks.start([0], dispatch_quantizes, 0, 2)
        ranks.start([1], dispatch_quantizes, 1, 2)
        ranks.results([0, 1])


@on_every_rank
def test_a_wrong_expert_on_one_rank_fails_both(rank, size):
    group, hosts = dist.new_group(backend="hccl"), dist.new_group(backend="shm")
    dist.all_reduce(ones(1), group=group)
    torch.npu.synchronize()
    ids = torch.tensor([[0], [9 * rank]]).int().npu()
    # Rank 0 goes first, since a call of a group that has failed raises at once.
    for turn in range(size):
        if turn == rank:
            torch.ops.npu.npu_moe_distribute_dispatch_v2(ones(2, 32), ids, name_of(group), size, rank, 2)
        dist.all_reduce(torch.ones(1), group=hosts)
    with pytest.raises(RuntimeError, match="expert_ids holds 9"):
        torch.npu.synchronize()


def dispatch_ones(rank, width, **options):
    ids = torch.zeros(2, 1).int().npu()
    torch.ops.npu.npu_moe_distribute_dispatch_v2(ones(2, width), ids, world(), 2, rank, 2, **options)


def combine_ones(rank, mode):
    x, ids = ones(2, 32), torch.zeros(2, 1).int().npu()
    where = world(), 2, rank, 2
    rows, _, places, _, totals, *_ = torch.ops.npu.npu_moe_distribute_dispatch_v2(x, ids, *where)
    torch.ops.npu.npu_moe_distribute_combine_v2(
        rows, ids, places, totals, x[:, :1].float(), *where, comm_quant_mode=mode
    )


def assert_limit(message, crossing, close=None):
    with pytest.raises(RuntimeError, match=message):
        crossing()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (close or list)()


@on_every_rank
def test_the_limits_of_an_a2(rank, size):
    scatter, alone = (
        torch.ops.npu.npu_mm_reduce_scatter_base,
        [dist.new_group([r]) for r in range(size)][rank],
    )
    x, where = ones(2, 256), (world(), size)
    by_itself = x, x.T, alone._get_backend(torch.device("npu")).get_hccl_comm_name(rank), 1
    codes, scale = x.char(), ones(1, 2).float()
    assert_limit("from 256", lambda: scatter(x[:, 1:], x.T[1:], *where), lambda: scatter(x, x.T, *where))
    assert_limit(
        "needs comm_mode",
        lambda: scatter(codes, codes.T, *where, x2_scale=scale),
        lambda: scatter(codes, codes.T, *where, x2_scale=scale, comm_mode="aiv"),
    )
    assert_limit("2, 4, 8, 16 or 32", lambda: scatter(*by_itself))
    assert_limit("from 2 to 64", lambda: torch.ops.npu.npu_quant_mm_reduce_scatter(*by_itself))
    assert_limit("multiple of 32", lambda: dispatch_ones(rank, 48), lambda: dispatch_ones(rank, 32))
    assert_limit("no kernel for float8", lambda: combine_ones(rank, 3), lambda: combine_ones(rank, 0))
    torch.npu.synchronize()


def cross_the_limit_of_an_a3():
    rank = dist.get_rank()
    assert_limit("from 1,024", lambda: dispatch_ones(rank, 992), lambda: dispatch_ones(rank, 1024))
    torch.npu.synchronize()


def test_the_limits_of_an_a3(tmp_path):
    with Ranks(2, {"chip": "A3"}) as ranks:
        ranks.run(join, "hccl", tmp_path)
        ranks.run(cross_the_limit_of_an_a3)
