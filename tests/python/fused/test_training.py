"""The operators that training frameworks add to attention and to experts."""

import pytest
import torch

from fused.calls import ops
from fused.checking import FLOATS, assert_near, check, leaf, on_npu


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def attention(q, k, v, scale, bias=0):
    """As [batch, heads, length, width]."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    return (q @ k.mT * scale + bias).softmax(-1) @ v


@pytest.mark.parametrize("dtype", FLOATS)
def test_attention_with_a_rope_part(dtype):
    def fused(q, k, v, q_rope, k_rope):
        return ops.npu_fusion_attention_v2(q, k, v, 4, "BNSD", query_rope=q_rope, key_rope=k_rope, scale=0.3)[
            0
        ]

    def formula(q, k, v, q_rope, k_rope):
        return attention(q, k, v, 0.3, q_rope @ k_rope.repeat_interleave(2, 1).mT * 0.3)

    shapes = (4, 5, 8), (2, 7, 8), (2, 7, 8), (4, 5, 4), (2, 7, 4)
    check(fused, formula, *(leaf(2, *shape, dtype=dtype) for shape in shapes))


@pytest.mark.parametrize(("kind", "shape"), [(0, (2, 4, 6, 6)), (1, (1, 4, 6, 6)), (2, (4,)), (3, (2, 4))])
def test_each_kind_of_bias(kind, shape):
    def fused(q, k, v, pse):
        starts = {"q_start_idx": [3], "kv_start_idx": [1]}
        return ops.npu_fusion_attention_v2(q, k, v, 4, "BNSD", pse=pse, pse_type=kind, scale=0.3, **starts)[0]

    def formula(q, k, v, pse):
        distance = torch.tensor([[abs(j + 1 - (i + 3)) for j in range(6)] for i in range(6)]).double()
        if kind >= 2:
            return attention(q, k, v, 0.3, -pse[..., None, None] * distance ** (1 if kind == 2 else 0.5))
        return attention(q, k, v, 0.3, pse * (0.3 if kind == 1 else 1))

    check(fused, formula, *(leaf(2, 4, 6, 8) for _ in range(3)), leaf(*shape))


def test_the_second_version_drops_what_the_first_drops():
    x, outcomes = leaf(2, 6, 16).detach().npu().requires_grad_(), []
    for operator in (ops.npu_fusion_attention, ops.npu_fusion_attention_v2):
        torch.manual_seed(1)
        y = operator(x, x, x, 2, "BSH", keep_prob=0.5)[0]
        outcomes.append((y, *torch.autograd.grad(y, x, y.detach())))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_two_steps_of_a_ring_give_the_whole_attention(dtype):
    q, k, v = (torch.randn(length, 2, 4 * 8, dtype=dtype) for length in (5, 9, 9))
    steps = [
        ops.npu_fusion_attention(*on_npu((q, k[part], v[part])), 4, "SBH", scale=0.3)[:3]
        for part in (slice(4), slice(4, 9))
    ]
    merged, top, total = ops.npu_ring_attention_update(*steps[0], *steps[1])
    q, k, v = (x.double().unflatten(2, (4, 8)).permute(1, 2, 0, 3) for x in (q, k, v))
    assert_near(merged, attention(q, k, v, 0.3).permute(2, 0, 1, 3).flatten(2))
    assert_near(top + total.log(), (q @ k.mT * 0.3).logsumexp(-1, keepdim=True).expand(top.shape))


@pytest.mark.parametrize("order", ["", "TND"])
def test_a_ring_of_packed_sequences(order):
    q, keys = torch.randn(5, 2, 64), torch.randn(2, 7, 2, 64)
    lengths = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [4, 7], "softmax_layout": order}
    steps = [ops.npu_fusion_attention(*on_npu((q, k, k)), 2, "TND", scale=0.1, **lengths)[:3] for k in keys]
    options = {"actual_seq_qlen": torch.tensor([0, 2, 5]).npu(), "input_softmax_layout": order}
    merged = ops.npu_ring_attention_update(*steps[0], *steps[1], input_layout="TND", **options)[0]
    for queries, seen in ((slice(2), slice(4)), (slice(2, 5), slice(4, 7))):
        own, k = (x.double().transpose(0, 1)[None] for x in (q[queries], keys[:, seen].flatten(0, 1)))
        assert_near(merged[queries], attention(own, k, k, 0.1)[0].transpose(0, 1))


@pytest.mark.parametrize("dtype", FLOATS)
def test_scaled_masked_softmax(dtype):
    mask = torch.rand(2, 1, 32, 32) < 0.3
    mask[0, 0, 3] = True

    def formula(x, mask, scale):
        return torch.where(mask, -10000, x * scale).softmax(-1)

    check(ops.npu_scaled_masked_softmax, formula, leaf(2, 3, 32, 32, dtype=dtype), mask, 0.7)


@pytest.mark.parametrize(("groups", "kind"), [([2, 2, 7], 0), ([2, 0, 5], 1)])
def test_weight_gradients_are_added_in_float32(groups, kind):
    total, x, dy = torch.randn(3 * 4, 6), torch.randn(8, 4).bfloat16(), torch.randn(8, 6).bfloat16()
    parts = zip(x[:7].double().split([2, 0, 5]), dy[:7].double().split([2, 0, 5]), strict=True)
    expected = total + torch.cat([left.t() @ right for left, right in parts])
    given = on_npu((total, x, dy, torch.tensor(groups)))
    assert_near(ops.npu_grouped_matmul_add(*given, group_list_type=kind), expected)
    assert ops.npu_grouped_matmul_add_(*given, group_list_type=kind) is given[0]
    assert_near(given[0], expected)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_experts_by_a_routing_map(seed, padded):
    torch.manual_seed(seed)
    tokens, experts, choices, capacity = 7, 4, 1 + seed % 3, 3
    routes = torch.rand(tokens, experts).argsort(1) < choices
    # An expert's own tokens come first, and with padding others fill its rows.
    queues = [sorted(range(tokens), key=lambda token: not column[token]) for column in routes.t()]
    sizes = [capacity] * experts if padded else routes.sum(0).tolist()
    rows = [(token, expert) for expert, queue in enumerate(queues) for token in queue[: sizes[expert]]]
    own, chosen = torch.tensor(rows).t()

    def fused(x, probs):
        options = {"probs": probs, "drop_and_pad": padded}
        y, weights, order = ops.npu_moe_token_permute_with_routing_map(
            x, routes.npu(), num_out_tokens=len(rows), **options
        )
        back = ops.npu_moe_token_unpermute_with_routing_map
        plain = back(y.sin(), order, x.shape, drop_and_pad=padded)
        return y, weights, plain, back(y.cos(), order, x.shape, routing_map=routes.npu(), **options)

    def formula(x, probs):
        y, weights, spread = x[own], probs[own, chosen], torch.eye(tokens).double()[:, own]
        return y, weights, spread @ y.sin(), spread @ (y.cos() * weights[:, None])

    check(fused, formula, leaf(tokens, 6), leaf(tokens, experts))


def test_only_the_probabilities_may_be_used():
    x, probs, routes = on_npu((leaf(2, 6), leaf(2, 2), torch.eye(2).bool()))
    ops.npu_moe_token_permute_with_routing_map(x, routes, probs=probs)[1].sum().backward()
    assert x.grad is None and probs.grad.equal(routes.float())


def test_tokens_must_choose_equally_many_experts():
    routes = torch.tensor([[True, True], [False, False]]).npu()
    with pytest.raises(RuntimeError, match="each token must choose 1 experts"):
        ops.npu_moe_token_permute_with_routing_map(torch.ones(2, 4).npu(), routes)
        torch.npu.synchronize()
