"""More steps of a layer of experts: gating with gradients, quantized routing, and fused products."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from fused.checking import assert_near, check, leaf, on_npu
from fused.narrow import (
    LARGEST,
    assert_dynamic,
    assert_hifloat8,
    assert_microscaled,
    assert_rounded,
    block_peaks,
    by_experts,
    call,
    e4m3,
    e5m2,
    in_tiles,
    integers,
    over_blocks,
    pack_int4,
    packed_scales,
    scales,
    swiglu,
)

SIZES = torch.tensor([3, 0, 5])
GROUP_OF_ROW = torch.arange(3).repeat_interleave(SIZES)


@pytest.mark.parametrize(("norm_type", "renorm"), [(1, 0), (0, 0), (0, 1)])
def test_gating_has_a_gradient(norm_type, renorm):
    def formula(x, k, **_):
        weights = (x.sigmoid() if norm_type else x.softmax(1)).topk(k).values
        return 2.5 * (weights / (weights.sum(1, keepdim=True) + 0.1) if norm_type or renorm else weights)

    options = {
        "norm_type": norm_type,
        "renorm": renorm,
        "routed_scaling_factor": 2.5,
        "eps": 0.1,
        "out_flag": True,
    }
    check(torch_npu.npu_moe_gating_top_k, formula, leaf(7, 8), 3, **options)


def test_gating_by_a_table():
    x, ids, table = torch.randn(5, 8), torch.randint(9, (5,)), torch.rand(9, 8).argsort()[:, :3].int()
    weights, experts, _ = call("npu_moe_gating_top_k", x, 3, input_ids=ids, tid2eid=table, norm_type=1)
    assert experts.equal(table[ids])
    assert_near(weights, F.normalize(x.double().sigmoid().gather(1, experts.long()), p=1))


@pytest.mark.parametrize("renorm", [0, 1])
def test_softmax_before_or_after_the_choice(renorm):
    x, finished = torch.randn(2, 4, 9), torch.rand(2, 4) < 0.4
    weights, experts, everything = call(
        "npu_moe_gating_top_k_softmax_v2", x, k=3, finished=finished, renorm=renorm, output_softmax=True
    )
    best = x.double().softmax(-1).topk(3)
    assert_near(weights, F.normalize(best.values, p=1, dim=-1) if renorm else best.values)
    assert experts.equal(best.indices.masked_fill(finished[..., None], 9).int())
    assert_near(everything, torch.empty(0) if renorm else x.double().softmax(-1))


@pytest.mark.parametrize("summed", [1, 2])
def test_only_the_best_groups_keep_their_scores(summed):
    x = torch.randperm(120).view(6, 5, 4).half() - 60
    scores = x.flatten(1).npu()
    torch.ops.atb._npu_group_topk(scores, 2, 5, summed)
    for found, groups in zip(scores.view_as(x).tolist(), x.tolist(), strict=True):
        best = sorted(groups, key=lambda group: -sum(sorted(group)[-summed:]))[:2]
        assert found == [group if group in best else [0] * 4 for group in groups]


@pytest.mark.parametrize("mode", [0, 1])
def test_experts_become_their_copies(mode):
    table = [[1, 7, 0, 0], [2, 3, 5, 0], [3, 1, 2, 4]]
    ids, weights, least, active = (
        torch.randint(3, (9, 2)),
        torch.rand(9, 2),
        torch.tensor([0.2, 0.5]),
        torch.arange(9) < 7,
    )
    options = {
        "expert_scales": weights,
        "pruning_threshold": least,
        "active_mask": active,
        "balance_mode": mode,
    }
    copies, kept = call(
        "npu_moe_update_expert", ids, torch.tensor(table).int(), local_rank_id=3, world_size=8, **options
    )
    for token, choices in enumerate(ids.tolist()):
        assert copies[token].tolist() == [
            table[e][1 + (token % table[e][0] if mode else [0, 0, 1][e])] for e in choices
        ]
    assert kept.equal((F.normalize(weights, p=1) >= least) & active[:, None])


def test_rerouting_orders_by_expert_and_then_by_sender():
    counts = torch.randint(4, (3, 5))
    owners = [expert for row in counts.tolist() for expert, count in enumerate(row) for _ in range(count)]
    order = torch.tensor(sorted(range(len(owners)), key=owners.__getitem__))
    tokens, scale = integers(len(owners), 4), scales(len(owners))
    for kind, listed in enumerate([order, order.argsort()]):
        found = call("npu_moe_re_routing", tokens, counts, per_token_scales=scale, idx_type=kind)
        torch.testing.assert_close(found, (tokens[order], scale[order], listed.int(), counts.sum(0)))
    with pytest.raises(RuntimeError, match="does not divide"):
        call("npu_moe_re_routing", tokens[1:], counts)


def routed(name, mode, width=300, **options):
    """The results, and the rows that they stand for."""
    x, experts = torch.randn(5, width).bfloat16(), torch.rand(5, 4).argsort()[:, :2].int()
    x[0] *= 1e-6
    rows = x.double()[experts.flatten().argsort(stable=True) // 2]
    return (
        call(name, x, experts, expert_num=4, quant_mode=mode, **options),
        rows,
        experts.flatten().bincount(minlength=4),
    )


def test_the_older_quantized_routing():
    name = "npu_moe_init_routing_quant"
    (stored, _, totals, nothing, scale), rows, counts = routed(name, 1, 16, expert_tokens_num_mode=1)
    assert_dynamic(stored, scale, rows)
    assert nothing is None and totals.equal(counts.cumsum(0).int())
    padding = {"drop_pad_mode": 1, "expert_capacity": 2, "expert_tokens_before_capacity_flag": True}
    (stored, _, nothing, before, scale), rows, counts = routed(
        name, 0, 16, scale=torch.tensor([20.0]), offset=torch.ones(1), **padding
    )
    assert nothing is scale is None and before.equal(counts.int())
    for found, own in zip(stored, rows.split(counts.tolist()), strict=True):
        assert_rounded(found[: len(own)], own[:2] * 20 + 1)


@pytest.mark.parametrize("mode", [4, 5, 11, 12, 14, 15])
def test_routing_with_blocks_of_float8(mode):
    (stored, _, _, scale), rows, _ = routed("npu_moe_init_routing_v2", mode)
    assert stored.dtype == (e5m2 if mode in (4, 11, 14) else e4m3)
    wanted = block_peaks(rows, 1, 128).clamp_min(1e-4 if mode > 12 else 0) / LARGEST[stored.dtype]
    if mode not in (11, 12):
        wanted = wanted.log2().ceil().exp2()
    torch.testing.assert_close(
        scale,
        (F.pad(wanted, (0, 1)).view(10, 2, 2) if mode in (11, 12) else wanted).float(),
        atol=0,
        rtol=1e-6,
    )
    assert_rounded(stored, rows / over_blocks(wanted, 1, 128, rows))


def test_routing_to_other_dtypes():
    name = "npu_moe_init_routing_v2"
    (stored, *_), rows, _ = routed(name, 6, 16)
    assert_hifloat8(stored, rows)
    (stored, *_), rows, _ = routed(name, 7, 16, scale=torch.tensor([3.0]))
    assert_hifloat8(stored, rows * 3)
    (stored, _, _, scale), rows, _ = routed(name, 8, 16)
    assert_hifloat8(stored, rows * 32768 / rows.abs().amax(1, keepdim=True))
    (stored, _, _, scale), rows, _ = routed(name, 13, 16)
    assert stored.dtype == torch.uint8
    assert_dynamic(stored.view(torch.int32), scale, rows, top=7)
    (stored, _, _, exponents), rows, _ = routed(name, 17, 64)
    is_small = rows.abs().amax(1) < 1e-4
    assert exponents.view(torch.uint8)[is_small].eq(127 - 22).all()
    assert_microscaled(
        stored[~is_small], exponents.view(torch.uint8)[~is_small, None], rows[~is_small], rounds_up=True
    )


@pytest.mark.parametrize("layout", ["plain", "view of tiles", "tiled by the program"])
def test_both_gated_products_take_every_layout(layout):
    x, weight, weight_scale, x_scale = integers(8, 32), integers(3, 32, 64), scales(3, 64), scales(8)
    given = {
        "plain": weight.npu(),
        "view of tiles": in_tiles(weight.npu()).view(3, 2, 2, 16, 32),
        "tiled by the program": weight.view(3, 2, 16, 2, 32).permute(0, 3, 1, 2, 4).contiguous().npu(),
    }[layout]
    exact = swiglu(*(by_experts(x, weight * weight_scale[:, None], SIZES) * x_scale[:, None]).chunk(2, 1))
    x, ends, weight_scale, x_scale = on_npu([x, SIZES.cumsum(0), weight_scale, x_scale])
    for stored, scale, *_ in (
        torch_npu.npu_grouped_matmul_swiglu_quant(x, given, ends, weight_scale, x_scale),
        torch_npu.npu_grouped_matmul_swiglu_quant_v2(x, [given], [weight_scale], x_scale, ends),
    ):
        assert_dynamic(stored.cpu(), scale.cpu(), exact)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_product_whose_rows_go_back_to_their_tokens(bits):
    x, weight, weight_scale, x_scale = (
        integers(9, 32),
        integers(3, 32, 8, bits=bits),
        scales(3, 1, 8),
        scales(9),
    )
    tokens, logit, shared, offset = (
        torch.randint(4, (9,)),
        torch.rand(9),
        torch.randn(2, 8).bfloat16(),
        torch.randn(3, 1, 8),
    )
    means, options = weight * weight_scale.double(), {"scale": weight_scale}
    if bits == 4:
        options = {"scale": packed_scales(weight_scale), "bias": 8 * means.sum(1).float(), "offset": offset}
        weight, means = pack_int4(weight), means + offset
    options |= {"pertoken_scale": x_scale, "logit": logit, "row_index": tokens, "output_bs": 4}
    options |= {"shared_input": shared, "shared_input_weight": 0.5, "shared_input_offset": 1}
    wanted = F.one_hot(tokens, 4).T.double() @ (by_experts(x, means, SIZES) * (x_scale * logit)[:, None])
    wanted[1:3] += shared / 2
    assert_near(call("npu_grouped_matmul_finalize_routing", x, weight, SIZES, **options), wanted)


@pytest.mark.parametrize(
    ("code", "formula"),
    [
        (1, F.relu),
        (2, lambda x: F.gelu(x, approximate="tanh")),
        (4, lambda x: x * (1.702 * x).sigmoid()),
        (5, F.silu),
    ],
)
def test_a_grouped_product_is_activated(code, formula):
    x, weight, weight_scale = integers(8, 16, bits=4), integers(3, 16, 8, bits=4), scales(3, 8)
    options = {"group_list": SIZES.cumsum(0), "split_item": 2, "group_type": 0, "output_dtype": torch.float16}
    (result,) = call("npu_grouped_matmul", [x], [weight], scale=[weight_scale], act_type=code, **options)
    assert_near(result, formula(by_experts(x, weight, SIZES) * weight_scale[GROUP_OF_ROW]))
