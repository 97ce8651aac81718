import itertools

import pytest
import torch

import torch_npu
from fused.checking import FLOATS, assert_near, check, leaf, on_npu
from fused.narrow import assert_dynamic, assert_microscaled, assert_rounded, call, e2m1, e4m3, microscaled
from support import blocked_stream

SIZES = [2, 0, 5, 3]


def npu(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device="npu")


def test_permute_gives_the_inverse_order():
    tokens = torch.arange(3.0, device="npu").view(3, 1)
    rows, places = torch_npu.npu_moe_token_permute(tokens, npu([[2, 0], [1, 2], [0, 1]]))
    assert rows.flatten().tolist() == [0, 2, 1, 2, 0, 1]
    assert places.tolist() == [4, 0, 2, 5, 1, 3] and places.dtype == torch.int32


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("count", "kept"), [(9, None), (9, 11), (9, -4), (9, 99), (0, None)])
def test_permute_and_back(dtype, count, kept):
    experts = torch.randint(4, (count, 3), dtype=torch.int32)
    order = sorted(range(count * 3), key=experts.flatten().tolist().__getitem__)[:kept]

    def fused(tokens, probs, gain):
        rows, places = torch_npu.npu_moe_token_permute(tokens, experts.npu(), kept)
        return torch_npu.npu_moe_token_unpermute(rows * gain, places, probs=probs), rows

    def formula(tokens, probs, gain):
        choices = torch.tensor(order, dtype=torch.long)
        rows = tokens[choices // 3]
        weighted = rows * gain * probs.flatten()[choices, None]
        return torch.zeros_like(tokens).index_add(0, choices // 3, weighted), rows

    gain = torch.rand(len(order), 1, dtype=dtype)
    check(fused, formula, leaf(count, 5, dtype=dtype), torch.rand(count, 3, requires_grad=True), gain)


def test_unpermute_without_probs_only_reorders():
    check(torch_npu.npu_moe_token_unpermute, lambda rows, places: rows[places], leaf(6, 4), torch.randperm(6))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("list_type", "groups"),
    [(0, list(itertools.accumulate(SIZES))), (1, SIZES), (2, [[0, 2], [2, 5], [3, 3], [1, 0]])],
)
def test_grouped_matmul_along_rows(dtype, list_type, groups):
    def formula(x, weight, bias=None, **_):
        experts = torch.arange(4).repeat_interleave(torch.tensor(SIZES))
        return torch.einsum("mk,mkn->mn", x[0], weight[0][experts]) + (bias[0][experts] if bias else 0)

    x, weight = torch.randn(10, 6, dtype=dtype), torch.randn(4, 7, 6, dtype=dtype).mT
    options = {"group_list": torch.tensor(groups), "group_list_type": list_type}
    for bias in (None, [torch.randn(4, 7)]):
        check(
            torch_npu.npu_grouped_matmul,
            formula,
            [x],
            [weight],
            bias=bias,
            split_item=2,
            group_type=0,
            **options,
        )


def test_grouped_matmul_gives_the_weight_gradient_without_waiting():
    x, grad = torch.randn(10, 6), torch.randn(10, 7)
    inputs, sizes = on_npu(([x.T], [grad])), npu(SIZES)
    with blocked_stream():
        (result,) = torch_npu.npu_grouped_matmul(
            *inputs, group_list=sizes, split_item=3, group_type=2, group_list_type=1
        )
    parts = zip(x.double().split(SIZES), grad.double().split(SIZES), strict=True)
    assert_near(result, torch.stack([rows.T @ grads for rows, grads in parts]))


def test_grouped_matmul_on_lists():
    x = torch.randn(10, 6)
    parts, weights = list(x.split(SIZES)), list(torch.randn(4, 6, 3))
    expected = [part.double() @ weight.double() for part, weight in zip(parts, weights, strict=True)]
    totals = list(itertools.accumulate(SIZES))
    for inputs, groups, group_type in [(parts, None, -1), ([x], totals, 0), ([x], npu(totals), 0)]:
        for split_item, wanted in [(0, expected), (3, [torch.cat(expected)])]:
            results = torch_npu.npu_grouped_matmul(
                *on_npu((inputs, weights)), group_list=groups, group_type=group_type, split_item=split_item
            )
            for result, value in zip(results, wanted, strict=True):
                assert_near(result, value)


def test_init_routing():
    x, scale = npu([[1.0], [2.0], [3.0]]), npu([10.0, 20.0, 30.0])
    experts = npu([[3, 0], [1, 3], [3, 1]], torch.int32)

    def route(**options):
        results = torch_npu.npu_moe_init_routing_v2(
            x, experts, scale=scale, expert_num=4, expert_tokens_num_flag=True, **options
        )
        return [result.flatten().tolist() for result in results]

    assert route() == [[1, 2, 3, 1, 2, 3], [3, 0, 1, 4, 5, 2], [1, 3, 3, 6], [10, 20, 30, 10, 20, 30]]
    assert route(active_expert_range=[1, 3], expert_tokens_num_type=1, active_num=2) == [
        [2, 3],
        [-1, -1, 0, -1, -1, 1],
        [2, 0],
        [20, 30],
    ]
    assert route(row_idx_type=1, expert_tokens_num_type=2)[1:3] == [
        [1, 2, 5, 0, 3, 4],
        [0, 1, 1, 2, 3, 3, 0, 0],
    ]
    assert route(row_idx_type=1, active_expert_range=[1, 2])[1] == [2, 5, 0, 3, 4, 1]
    assert route(drop_pad_mode=1, expert_capacity=2)[:2] == [[1, 0, 2, 3, 0, 0, 1, 2], [6, 0, 2, 7, -1, 3]]
    x, experts, scale = x[:0], experts[:0], scale[:0]
    assert route() == [[], [], [0, 0, 0, 0], []]


def test_permute_takes_int8_tokens():
    tokens, experts = torch.tensor([[1], [2]], dtype=torch.int8), torch.tensor([1, 0])
    assert torch.ops.npu.npu_moe_token_permute(tokens.npu(), experts.npu())[0].tolist() == [[2], [1]]


def test_unpermute_without_probs_keeps_no_tokens():
    rows, kept = torch.ones(2, 8, device="npu", requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        tokens = torch.ops.npu.npu_moe_token_unpermute(rows, torch.tensor([1, 0]).int().npu())
    assert sum(kept) == 2
    assert torch.autograd.grad(tokens, rows, tokens.detach().cumsum(0))[0][:, 0].tolist() == [2, 1]


def chosen_experts(scores, k, groups, kept, summed):
    size = len(scores) // groups
    merits = [sum(sorted(scores[group * size :][:size])[-summed:]) for group in range(groups)]
    best = sorted(range(groups), key=lambda group: -merits[group])[:kept]
    return sorted((e for e in range(len(scores)) if e // size in best), key=lambda e: -scores[e])[:k]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("groups", "kept", "select", "renorm", "sigmoid"),
    [(1, 1, 0, 0, 0), (1, 1, 0, 1, 0), (4, 2, 0, 0, 1), (4, 2, 1, 0, 1)],
)
def test_gating(dtype, groups, kept, select, renorm, sigmoid):
    x, bias = torch.randn(7, 16).to(dtype), torch.randn(16).to(dtype) / 4
    x[0], bias[:8] = 0, 0
    options = {"k_group": kept, "group_count": groups, "group_select_mode": select, "renorm": renorm}
    options |= {"norm_type": sigmoid, "out_flag": True, "routed_scaling_factor": 2.5, "eps": 0.01}
    weights, experts, all_weights = found = call("npu_moe_gating_top_k", x, 3, bias=bias, **options)
    p = x.double().sigmoid() if sigmoid else x.double().softmax(1)
    assert experts.tolist() == [
        chosen_experts(row, 3, groups, kept, select + 1) for row in (p + bias).tolist()
    ]
    picked = p.gather(1, experts.long())
    assert_near(weights, 2.5 * picked / (picked.sum(1, keepdim=True) + 0.01 if renorm or sigmoid else 1))
    assert_near(all_weights, p)
    torch.testing.assert_close(call("_C_ascend::moe_gating_top_k", x, 3, bias_opt=bias, **options), found)


def test_the_older_operators_make_a_layer():
    x, logits, skip, bias = torch.randn(5, 4), torch.randn(5, 3), torch.randn(5, 4), torch.randn(3, 4)
    weights, experts, places = call("npu_moe_gating_top_k_softmax", logits, None, 2)
    best = logits.double().softmax(1).topk(2)
    assert experts.equal(best.indices.int()) and places.tolist() == [[t, 5 + t] for t in range(5)]
    rows, row_of, ordered = call("npu_moe_init_routing", x, places, experts, 5)
    assert ordered.tolist() == sorted(experts.flatten().tolist())
    assert call("npu_moe_init_routing", x, places, experts, 2)[0].equal(rows[:4])
    assert call("npu_moe_compute_expert_tokens", ordered, 3).tolist() == [
        (experts <= e).sum() for e in range(3)
    ]
    found = call(
        "npu_moe_finalize_routing", rows * ordered[:, None], skip, skip, bias, weights, row_of, experts
    )
    each = x.double()[:, None] * best.indices[..., None] + bias[best.indices]
    assert_near(found, 2 * skip + (each * best.values[..., None]).sum(1))


def test_finished_rows_get_no_expert():
    finished = torch.tensor([[True, False]])
    _, experts, places = call("npu_moe_gating_top_k_softmax", torch.arange(6.0).view(1, 2, 3), finished, 2)
    assert experts.tolist() == [[[3, 3], [2, 1]]] and places.tolist() == [[[0, 2], [1, 3]]]


@pytest.mark.parametrize(("mode", "wanted"), [(0, [9, 2]), (1, [9, 2]), (2, [8, 3]), (3, [8, 3])])
def test_the_orders_of_finalize(mode, wanted):
    rows, places = (
        torch.tensor([1.0, 2, 4, 8]).view((2, 2, 1) if mode % 2 else (4, 1)),
        torch.tensor([3, -1, 0, 1]),
    )
    found = call("npu_moe_finalize_routing", rows, None, None, None, None, places.int(), None, mode, 2)
    assert found.flatten().tolist() == wanted


def test_routing_quantizes_the_rows_of_the_active_experts():
    x, experts = torch.randn(3, 80).bfloat16(), torch.tensor([[3, 0], [1, 2], [2, 1]]).int()
    rows, smooth, one = x.double()[[1, 2, 1, 2]], torch.rand(2, 80), torch.ones(1)

    def route(x=x, name="npu_moe_init_routing_v2", **options):
        values, _, _, scales = call(name, x, experts, expert_num=4, active_expert_range=[1, 3], **options)
        assert not values[4:].view(torch.uint8).any()
        return values[:4], scales[:4]

    assert_dynamic(*route(quant_mode=1), rows)
    assert_dynamic(*route(quant_mode=1, scale=smooth[:1]), rows * smooth[0])
    assert_dynamic(*route(quant_mode=1, scale=smooth), rows * smooth[[0, 0, 1, 1]])
    assert_rounded(route(quant_mode=0, scale=one * 50, offset=one)[0], rows * 50 + 1)
    assert_rounded(route(name="_C_ascend::npu_moe_init_routing_custom", scale=one, offset=one)[0], rows + 1)
    assert_microscaled(*route(quant_mode=9), rows)
    for mode in (2, 3):
        values, exponents = route(quant_mode=mode)
        assert_microscaled(values, exponents.view(4, 2, 2), rows, rounds_up=True)
    for dtype in (e4m3, e2m1):
        stored, exponents, _ = microscaled(3, 80, dtype=dtype)
        values, moved = route(stored, scale=exponents, x_dtype=dtype)
        assert values.view(torch.uint8).equal(stored.view(torch.uint8)[[1, 2, 1, 2]])
        assert moved.equal(exponents[[1, 2, 1, 2]])
