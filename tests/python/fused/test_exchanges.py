"""Products that are fused with all_to_all, and the other kinds of experts, on two ranks of a 950."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import torch_npu
from distributed.ranks import joined, on_every_rank
from fused.checking import assert_near, on_npu
from fused.narrow import (
    block_peaks,
    by_experts,
    call,
    e4m3,
    e5m2,
    e8m0,
    hifloats,
    integers,
    microscaled,
    over_blocks,
    scales,
)

# How many rows each rank sends to each of the six experts.
COUNTS = torch.tensor([[2, 0, 1, 3, 1, 0], [1, 4, 0, 0, 2, 2]])
EXPERTS = [torch.arange(6).repeat_interleave(row) for row in COUNTS]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    yield from joined(2, "cpu:gloo,npu:hccl", tmp_path_factory, chip="950")


def name_of(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def counts_for(rank):
    """What it sends, and what it gets."""
    return COUNTS[rank].tolist(), COUNTS[:, 3 * rank : 3 * rank + 3].flatten().tolist()


def arriving(rank, rows):
    """From each rank's rows, those that this rank's experts get."""
    return torch.cat(
        [
            own[experts == e]
            for e in range(3 * rank, 3 * rank + 3)
            for own, experts in zip(rows, EXPERTS, strict=True)
        ]
    )


@on_every_rank
def test_the_experts_products_after_and_before_the_exchange(rank, size):
    torch.manual_seed(0)
    xs, weights = [torch.randn(len(experts), 8).half() for experts in EXPERTS], torch.randn(6, 8, 4).half()
    shared = {
        "mm_x": torch.randn(3, 5).half(),
        "mm_weight": torch.randn(2, 5).half(),
        "trans_mm_weight": True,
    }
    products = [by_experts(x, weights, row) for x, row in zip(xs, COUNTS, strict=True)]
    own, (sent, received) = weights[3 * rank : 3 * rank + 3], counts_for(rank)

    y, shared_y, rows = call(
        "npu_alltoallv_gmm", xs[rank], own, name_of(), size, sent, received, permute_out_flag=True, **shared
    )
    assert rows.equal(arriving(rank, xs))
    assert_near(y, arriving(rank, products))
    assert_near(shared_y, shared["mm_x"].double() @ shared["mm_weight"].double().T)
    y, nothing = call(
        "npu_gmm_alltoallv", rows, own.mT.contiguous(), name_of(), size, received, sent, trans_gmm_weight=True
    )
    assert nothing is None
    assert_near(y, products[rank])
    with pytest.raises(RuntimeError, match="send_counts add up to"):
        call("npu_alltoallv_gmm", xs[rank][1:], own, name_of(), size, sent, received)


@on_every_rank
def test_their_quantized_forms(rank, size):
    torch.manual_seed(0)
    own, (sent, received) = slice(3 * rank, 3 * rank + 3), counts_for(rank)
    stored, exponents, means = zip(*(microscaled(len(experts), 64) for experts in EXPERTS), strict=True)
    weights, weight_scales, weight_means = microscaled(6, 4, 64)
    products = [by_experts(x, weight_means.mT, row) for x, row in zip(means, COUNTS, strict=True)]
    options = {"gmm_x_quant_mode": 6, "gmm_weight_quant_mode": 6}
    options |= dict.fromkeys(["gmm_x_scale_dtype", "gmm_weight_scale_dtype"], torch_npu.float8_e8m0fnu)
    given = stored[rank], weights[own].mT, exponents[rank], weight_scales[own].transpose(1, 2)
    y, _, _ = call(
        "npu_alltoallv_quant_gmm", *given, name_of(), size, sent, received, torch.float16, **options
    )
    assert_near(y, arriving(rank, products))

    (stored, means), (weights, weight_means) = (
        zip(*(hifloats(len(experts), 8) for experts in EXPERTS), strict=True),
        hifloats(6, 8, 4),
    )
    options = {
        "mm_x": stored[0],
        "mm_weight": weights[0],
        "mm_x_scale": torch.ones(1),
        "mm_weight_scale": torch.tensor([0.5]),
    }
    for name in "gmm_x", "gmm_weight", "mm_x", "mm_weight":
        options |= {f"{name}_quant_mode": 1, f"{name}_dtype": torch_npu.hifloat8}
    given = (
        arriving(rank, stored),
        weights[own],
        torch.tensor([2.0]),
        torch.tensor([3.0]),
        name_of(),
        size,
        received,
        sent,
    )
    y, shared_y = call("npu_quant_gmm_alltoallv", *given, torch.float16, mm_y_dtype=torch.bfloat16, **options)
    assert_near(y, 6 * by_experts(means[rank], weight_means, COUNTS[rank]))
    assert_near(shared_y, means[0] @ weight_means[0] / 2)

    alone = name_of([dist.new_group([r]) for r in range(size)][rank])
    given = stored[0][:3], weights[:3], torch.ones(1), torch.ones(1), alone, 1, [1] * 3, [1] * 3
    with pytest.raises(RuntimeError, match="from 2 to 256"):
        call("npu_quant_gmm_alltoallv", *given, torch.float16, mm_y_dtype=torch.bfloat16, **options)
    with pytest.raises(RuntimeError, match="2, 4, 8 or 16"):
        call("npu_matmul_all_to_all", torch.eye(2).half(), torch.eye(2).half(), alone, 1)


@on_every_rank
def test_rows_are_traded_for_columns(rank, size):
    torch.manual_seed(0)
    x, weight, bias, where = (
        torch.randn(6, 128).half(),
        torch.randn(128, 4).half(),
        torch.randn(4),
        (name_of(), size),
    )
    rows, columns = x.chunk(size)[rank], x.chunk(size, 1)[rank]
    y, exchanged = call("npu_all_to_all_matmul", columns, weight, *where, bias)
    assert exchanged.equal(rows)
    assert_near(y, rows.double() @ weight.double() + bias)
    assert_near(
        call("npu_matmul_all_to_all", rows, weight, *where, bias),
        (x.double() @ weight.double() + bias).chunk(size, 1)[rank],
    )

    weight, weight_scale, steps = integers(128, 4), scales(4), rows.float().abs().amax(1, keepdim=True) / 127
    y, nothing = call(
        "npu_all_to_all_quant_matmul",
        columns,
        weight,
        *where,
        x2_scale=weight_scale,
        x1_quant_dtype=torch.int8,
        all2all_out_flag=False,
    )
    assert nothing is None
    assert_near(y, (rows / steps).round().double() @ weight.double() * steps * weight_scale)
    x, x_scale = integers(6, 128), scales(6)
    wanted = x.double() @ weight.double() * x_scale[:, None] * weight_scale
    options = {"x1_scale": x_scale.chunk(size)[rank], "x2_scale": weight_scale}
    assert_near(
        call("npu_quant_matmul_all_to_all", x.chunk(size)[rank], weight, *where, **options),
        wanted.chunk(size, 1)[rank],
    )
    y, _ = call(
        "npu_all_to_all_quant_matmul", x.chunk(size, 1)[rank], weight, *where, x1_quant_mode=3, **options
    )
    assert_near(y, wanted.chunk(size)[rank])

    (x, x_scale, x_means), (weight, weight_scale, weight_means) = microscaled(6, 128), microscaled(4, 128)
    options = {
        "x2_scale": weight_scale.transpose(0, 1),
        "x1_scale_dtype": e8m0,
        "x2_scale_dtype": e8m0,
        "y_dtype": torch.float32,
    }
    y, _ = call(
        "npu_all_to_all_quant_matmul",
        x.chunk(size, 1)[rank],
        weight.T,
        *where,
        x1_scale=x_scale.chunk(size, 1)[rank],
        x1_quant_mode=6,
        **options,
    )
    assert_near(y, (x_means @ weight_means.T).chunk(size)[rank])
    y, gathered, _ = call(
        "npu_all_gather_quant_mm",
        x.chunk(size)[rank],
        weight.T,
        *where,
        x1_scale=x_scale.chunk(size)[rank],
        **options,
    )
    assert gathered.dtype == e4m3 and gathered.double().equal(x.double())
    assert_near(y, x_means @ weight_means.T)


@on_every_rank
def test_a_sum_that_travels_as_int8(rank, size):
    torch.manual_seed(0)
    x, weight, scale = integers(size, 4, 8), integers(size, 8, 6), scales(6)
    first, second = torch.full((6,), 4.0).half(), torch.full((6,), 16.0).half()
    parts = (x.double() @ weight.double() * scale / 4).round().clamp(-128, 127)
    options = {"dequant_scale": scale, "comm_quant_scale_1": first, "comm_quant_scale_2": second}
    assert_near(
        call("npu_mm_all_reduce_base", x[rank], weight[rank], name_of(), **options),
        (parts.sum(0) / 4).round() * 16,
    )


def through_blocks(values, dtype, top, width, of_scales=torch.float64):
    steps = over_blocks(block_peaks(values, 1, width) / top, 1, width, values)
    scaled = values / steps
    return (scaled.round() if dtype == torch.int8 else scaled.to(dtype).double()) * steps.to(of_scales)


@on_every_rank
def test_a_sum_that_travels_as_float8(rank, size):
    torch.manual_seed(0)
    x, weight = torch.randn(size, 2, 8).to(e4m3), torch.randn(size, 8, 160).to(e4m3)
    options = {"dequant_scale": torch.ones(160), "pertoken_scale": torch.ones(2), "y_dtype": torch.float32}
    parts = sum(through_blocks(part, e4m3, 448, 128) for part in x.double() @ weight.double())
    found = call("npu_mm_all_reduce_base", x[rank], weight[rank], name_of(), comm_quant_mode=1, **options)
    assert_near(found, through_blocks(parts, e4m3, 448, 128))


def through_experts(rank, size, x, ids, factors, combine, given, **layout):
    """Each of this rank's experts multiplies by its factor."""
    x, ids, given = on_npu([x, ids, given])
    layout |= {"group_ep": name_of(), "ep_world_size": size, "ep_rank_id": rank}
    rows, _, places, counts, totals, _, _ = torch_npu.npu_moe_distribute_dispatch_v2(x, ids, **layout)
    rows[: counts.sum()] *= factors.half().repeat_interleave(counts.cpu())[:, None].npu()
    return combine(rows, ids, places, totals, **given, **layout)


@on_every_rank
def test_experts_that_need_no_rank_and_a_norm_after_combining(rank, size):
    torch.manual_seed(rank)
    x, ids, weights = torch.randn(7, 32).half(), torch.rand(7, 8).argsort()[:, :3].int(), torch.rand(7, 3)
    first, second, constant = torch.randn(3, 2, 32).half()
    given = {
        "expert_scales": weights,
        "ori_x": x,
        "const_expert_alpha_1": first,
        "const_expert_alpha_2": second,
        "const_expert_v": constant,
    }
    layout = {"moe_expert_num": 4, "zero_expert_num": 1, "copy_expert_num": 1, "const_expert_num": 2}
    wide, factors = x.double(), torch.tensor([2.0, 4, -1, 0.5])
    results = torch.stack(
        [
            *(wide * factor for factor in factors),
            wide * 0,
            wide,
            *(wide * first[i] + second[i].double() * constant[i] for i in range(2)),
        ],
        1,
    )
    wanted = (results[torch.arange(7)[:, None], ids] * weights[..., None]).sum(1)
    call_with = rank, size, x, ids, factors.chunk(size)[rank]
    assert_near(through_experts(*call_with, torch_npu.npu_moe_distribute_combine_v2, given, **layout), wanted)

    given |= {"residual_x": torch.randn(7, 1, 32).half(), "gamma": torch.randn(32).half(), "norm_eps": 0.5}
    y, rstd, total = through_experts(
        *call_with, torch_npu.npu_moe_distribute_combine_add_rms_norm, given, **layout
    )
    wanted = wanted[:, None] + given["residual_x"]
    assert_near(total, wanted)
    assert_near(rstd, (wanted.square().mean(-1, keepdim=True) + 0.5) ** -0.5)
    assert_near(y, F.rms_norm(wanted, [32], given["gamma"].double(), 0.5))


@on_every_rank
def test_results_that_travel_back_quantized(rank, size):
    torch.manual_seed(rank)
    x, ids = torch.randn(4, 64).half(), torch.tensor([[0], [1], [1], [0]]).int()
    powers = over_blocks(2 ** block_peaks(x, 1, 32).log2().floor(), 1, 32, x)
    for mode, wanted in (
        (2, through_blocks(x.double(), torch.int8, 127, 8, torch.float16)),
        (3, (x / powers).clamp(-1.75, 1.75).mul(2**15).to(e5m2).double() * powers / 2**15),
        (4, (x / powers).clamp(-1.75, 1.75).mul(2**8).to(e4m3).double() * powers / 2**8),
    ):
        given = {"expert_scales": torch.ones(4, 1), "comm_quant_mode": mode}
        combine = torch_npu.npu_moe_distribute_combine_v2
        y = through_experts(rank, size, x, ids, torch.ones(1), combine, given, moe_expert_num=2)
        assert y.cpu().equal(wanted.half()) and not y.cpu().equal(x)


@on_every_rank
def test_a_rank_for_the_shared_expert(rank, size):
    torch.manual_seed(rank)
    x, ids, weights = torch.randn(5, 32).half(), torch.rand(5, 3).argsort()[:, :2].int(), torch.rand(5, 2)
    factors, active = [torch.tensor([8.0]), torch.tensor([2.0, -1, 0.5])], torch.arange(5) < 4 - rank
    layout = {"moe_expert_num": 3, "shared_expert_rank_num": 1, "x_active_mask": active.npu()}
    y = through_experts(
        rank,
        size,
        x,
        ids,
        factors[rank],
        torch_npu.npu_moe_distribute_combine_v2,
        {"expert_scales": weights},
        **layout,
    )
    assert_near(y, x.double() * ((8 + (factors[1][ids] * weights).sum(1)) * active)[:, None])


@on_every_rank
def test_a_barrier_holds_the_stream_until_all_have_come(rank, size):
    x, event = torch.ones(2).npu(), torch.npu.Event()
    name = name_of()
    if rank == 0:
        assert torch_npu._npu_distribute_barrier(x, name, size) is x
        event.record()
        time.sleep(0.05)
        assert not event.query()
    dist.all_reduce(torch.zeros(1))
    if rank == 1:
        torch_npu._npu_distribute_barrier(x, name, size)
    assert x.tolist() == [1, 1]


@on_every_rank
def test_a_950_drops_attention_by_the_given_seed(rank, size):
    x = torch.randn(2, 16, 32).half().npu()
    first, again, other = (
        torch.ops.npu.npu_fusion_attention_v2(x, x, x, 2, "BSH", keep_prob=0.5, seed=seed, offset=8)
        for seed in (3, 3, 4)
    )
    assert first[4:6] == (3, 8) and first[0].equal(again[0]) and not first[0].equal(other[0])
