"""Sampling, and the small operators around it."""

import math

import pytest
import torch

import torch_npu
from fused.checking import FLOATS, assert_near
from fused.narrow import call, e4m3
from support import blocked_stream


def kept_words(logits, p, k):
    """From the least likely word up, as long as those that are dropped weigh at most 1 - p."""
    least = sorted(logits)[-min(k, len(logits))]
    words = sorted((value, word) for word, value in enumerate(logits) if value >= least)
    weights = [math.exp(value) for value, _ in words]
    first = next((i for i in range(len(words)) if sum(weights[: i + 1]) > (1 - p) * sum(weights)), -1)
    return {word for _, word in words[first:]}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("by_p", "by_k"), [(True, True), (True, False), (False, True)])
def test_top_k_top_p(dtype, by_p, by_k):
    # Halves make ties.
    logits = (torch.randn(8, 40) * 4).round().div(2).to(dtype)
    p, k = torch.tensor([0, 1, *torch.rand(6)]).to(dtype), torch.tensor([9, 40, 1, 2, 5, 17, 39, 99]).int()
    found = call("npu_top_k_top_p", logits, p if by_p else None, k if by_k else None)
    for row in range(8):
        kept = kept_words(logits[row].tolist(), p[row].item() if by_p else 1, k[row].item() if by_k else 40)
        assert found[row].tolist() == [
            x if i in kept else -math.inf for i, x in enumerate(logits[row].tolist())
        ]


def test_top_k_top_p_needs_one_of_them():
    with pytest.raises(RuntimeError, match="p or k is required"):
        call("npu_top_k_top_p", torch.ones(2, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, e4m3], ids=str)
def test_scatter_writes_through_strides_and_skips_padding(dtype):
    whole, updates = torch.zeros(4, 2, 3, 5), torch.arange(30.0).view(2, 3, 5) % 16
    indices = torch.tensor([[[3, 0], [-1, 0], [0, 2]], [[1, 1], [4, 0], [2, -1]]])
    buffer = whole.to(dtype).npu()
    cache = buffer[:, 1]
    assert torch_npu.npu_scatter_nd_update_(cache, indices.npu(), updates.to(dtype).npu()) is cache
    whole[3, 1, 0], whole[0, 1, 2], whole[1, 1, 1] = updates[0, 0], updates[0, 2], updates[1, 0]
    assert buffer.cpu().float().equal(whole)


def test_a_prefetch_is_only_checked():
    weight = torch.ones(4, device="npu")
    with blocked_stream():
        assert torch_npu.npu_prefetch(weight, None, 1 << 20, 15) is None
    for size, offset, message in ((0, 0, "max_size"), (1, 16, "16 bytes"), (1, -1, "offset")):
        with pytest.raises(RuntimeError, match=message):
            torch_npu.npu_prefetch(weight, weight, size, offset)


def test_vllm_ascends_gemma_norm():
    x, gamma = torch.randn(2, 3, 8).half(), torch.randn(8).half()
    y, rstd = call("_C_ascend::npu_gemma_rms_norm", x, gamma, 0.1)
    wanted = (x.double().square().mean(-1, keepdim=True) + 0.1).rsqrt()
    assert_near(rstd, wanted)
    assert_near(y, x.double() * wanted * (1 + gamma.double()))


def test_updating_a_copy():
    x, rows = torch.randn(4, 3).npu(), torch.tensor([[2], [0]]).npu()
    expected = x.index_fill(0, rows[:, 0], 1)
    assert torch_npu.npu_scatter_nd_update(x, rows, torch.ones(2, 3).npu()).equal(expected) and not x.equal(
        expected
    )


def passing_words(logits, k, p, least):
    """With their probabilities, in the order in which they meet `q`."""
    words = (
        logits.argsort(descending=True)[: k if k > 0 else None]
        if k > 0 or p < 1
        else torch.arange(len(logits))
    )
    weights = logits[words].double().softmax(0)
    passes = ((weights.cumsum(0) - weights < p) | (p >= 1)) & (weights >= weights.max() * least)
    return words[passes], weights[passes]


def test_sampling_filters_and_then_races_the_words():
    rows = [(k, p, least) for k in (0, 5) for p in (1.0, 0.7) for least in (0.0, 0.3)] * 4
    logits, q = torch.randn(len(rows), 12), torch.rand(len(rows), 12)
    k, p, least = (torch.tensor(column).npu() for column in zip(*rows, strict=True))
    chosen, left = torch_npu.npu_top_k_top_p_sample(
        logits.npu(), k.int(), p, q.npu(), is_need_logits=True, min_ps=least
    )
    for i, row in enumerate(rows):
        words, weights = passing_words(logits[i], *row)
        assert chosen[i] == words[(weights / q[i, : len(words)]).argmax()]
        assert left[i].cpu().equal(torch.full((12,), -torch.inf).index_copy(0, words, logits[i, words]))


def test_drawn_words_follow_their_probabilities_and_the_generator():
    logits = torch.tensor([0.1, 0.6, 0.05, 0.25]).log().expand(4000, 4).npu()
    given = logits, torch.full((4000,), 3).int().npu(), torch.ones(4000).npu()
    first, second = (
        torch_npu.npu_top_k_top_p_sample(
            *given, post_sample="multiNomial", generator=torch.Generator("npu").manual_seed(2)
        )[0]
        for _ in range(2)
    )
    assert first.equal(second)
    torch.testing.assert_close(
        first.cpu().bincount() / 4000, torch.tensor([0.1, 0.6, 0, 0.25]) / 0.95, atol=0.03, rtol=0
    )


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("places", [[2, 0, 1], [[2, 1], [0, 3], [2, 3]]], ids=["starts", "rows"])
def test_spans_are_written_from_their_starts(axis, places):
    cache = torch.randn(3, 5, 5)
    updates, expected = torch.randn(3, 5, 5).narrow(axis, 0, 2), cache.clone()
    for index, place in enumerate(places):
        row, start = place if isinstance(place, list) else (index, place)
        expected.movedim(axis, 1)[row, start : start + 2] = updates.movedim(axis, 1)[index]
    given = cache.npu(), torch.tensor(places).npu(), updates.npu(), axis
    assert torch_npu.scatter_update(*given).cpu().equal(expected) and given[0].cpu().equal(cache)
    assert torch_npu.scatter_update_(*given).cpu().equal(expected)
    torch_npu.scatter_update_(given[0], given[1] + 2, *given[2:])
    with pytest.raises(RuntimeError, match="outside input"):
        torch.npu.synchronize()


def test_a_decoder_advances_by_one_token_and_pads_the_rest():
    tokens, positions, lengths, slots = state = torch.tensor([[9] * 3, [9] * 3, [5, 2, 7], [9] * 3]).npu()
    sampled, table = torch.tensor([[11], [12]]).npu(), torch.tensor([[3, 1], [5, 4], [0, 2]]).npu()
    torch_npu.npu_advance_step_flashattn(tokens, sampled, positions, lengths, slots, table, 3, 2, 4)
    # As the kernel has it, each block is the first row's plus the offset of the query's row.
    assert state.tolist() == [[11, 12, 0], [5, 2, 0], [6, 3, 7], [1 * 4 + 1, (3 + 2) * 4 + 2, -1]]


def test_a_decoder_advances_past_the_accepted_drafts():
    tokens, positions, lengths, slots = state = torch.tensor([[9] * 4, [0, 1, 2, 3], [9] * 4, [9] * 4]).npu()
    sampled, table = torch.tensor([[[11, 12], [13, -1]], [[3, 1], [5, 4]]]).npu()
    drafts = {"spec_token": torch.tensor([[21], [22]]).npu(), "accepted_num": torch.tensor([1, 0]).npu()}
    torch_npu.npu_advance_step_flashattn(tokens, sampled, positions, lengths, slots, table, 2, 2, 4, **drafts)
    assert state.tolist() == [[12, 21, 13, 22], [2, 3, 3, 4], [3, 4, 4, 5], [14, 15, 23, 16]]


def test_an_update_in_place_can_be_functionalized():
    def write(cache, places, updates):
        return torch_npu.scatter_update_(cache[1:], places, updates, 1).sum()

    given = torch.zeros(2, 3).npu(), torch.tensor([1]).npu(), torch.ones(1, 2).npu()
    assert torch.func.functionalize(write)(*given) == 2 and given[0].tolist() == [[0, 0, 0], [0, 1, 1]]
