"""Reading and writing paged caches, and merging partial attentions."""

import random

import pytest
import torch

import torch_npu
from fused.checking import FLOATS, assert_near, on_npu
from fused.test_inference import attend
from support import blocked_stream

BLOCK = 8


def in_nz(cache):
    """From [blocks, block_size, heads, width]."""
    return cache.flatten(2).unflatten(2, (-1, 32 // cache.itemsize)).transpose(1, 2).contiguous()


def alternating(*caches):
    """As vLLM keeps them: block by block in one buffer."""
    return torch.stack(caches, 1).npu().unbind(1)


@pytest.mark.parametrize("arrange", [torch.clone, in_nz])
def test_the_writers_fill_their_slots_and_nothing_else(arrange):
    tokens, caches = torch.randn(2, 4, 2, 32).half(), torch.randn(2, 3, BLOCK, 2, 32).half()
    slots = torch.tensor([23, -1, 0, 9]).int()
    given, single, newer = alternating(*map(arrange, caches)), caches[0].npu(), caches[0].npu()
    key, value, places = on_npu((*tokens, slots))
    with blocked_stream():
        torch_npu._npu_reshape_and_cache(key, value, *given, places)
        torch_npu._npu_reshape_and_cache_siso(key, single, places)
        assert torch_npu.npu_scatter_pa_cache(key, places, key_cache=newer) is newer
    caches.flatten(1, 2)[:, [23, 0, 9]] = tokens[:, [0, 2, 3]]
    assert all(actual.cpu().equal(arrange(wanted)) for actual, wanted in zip(given, caches, strict=True))
    assert single.cpu().equal(caches[0]) and newer.cpu().equal(caches[0])


@pytest.mark.parametrize("seed", range(8))
def test_the_readers_give_each_sequences_tokens_in_turn(seed):
    draw = random.Random(seed)
    totals, arrange = bool(seed % 2), (torch.clone, in_nz)[seed // 2 % 2]
    caches, table = torch.randn(2, 15, BLOCK, 2, 32).bfloat16(), torch.randperm(15).view(3, 5).int()
    lengths = torch.tensor([draw.choice([0, 1, 8, 21]) for _ in range(2)] + [3]).int()
    starts = torch.tensor([draw.choice([0, 8, 19]) for _ in range(3)]).int() * (seed >= 4)
    rows = [caches[:, blocks].flatten(1, 2) for blocks in table]
    # A start is rounded down to its block.
    spans = zip(rows, starts // BLOCK * BLOCK, lengths, strict=True)
    expected = torch.cat([row[:, start : start + length] for row, start, length in spans], 1)

    counts = torch.cat([lengths[:1] * 0, lengths.cumsum(0).int()]) if totals else lengths
    given = (*alternating(*map(arrange, caches)), table.npu(), counts.npu())
    starts = starts.npu() if seed >= 4 else None
    out = torch.ones(2, 2, lengths.sum() + 1, 2, 32).bfloat16().npu()
    with blocked_stream():
        torch_npu.npu_gather_pa_kv_cache(*given, *out[0], seq_offset=starts, is_seq_lens_cumsum=totals)
        torch_npu.atb.npu_paged_cache_load(
            *given, seq_starts=starts, cumsum=totals, key=out[1, 0], value=out[1, 1]
        )
    assert all(both[:, :-1].cpu().equal(expected) and both[:, -1].eq(1).all() for both in out)
    blank = torch.ones_like(out[0])
    copies = torch_npu.npu_gather_pa_kv_cache_functional(
        *given, *blank, seq_offset=starts, is_seq_lens_cumsum=totals
    )
    assert torch.stack(copies).equal(out[0]) and blank.eq(1).all()
    if arrange is torch.clone:
        made = torch_npu.atb.npu_paged_cache_load(*given, seq_starts=starts, cumsum=totals)
        assert torch.stack(made).cpu().equal(expected)


def test_a_block_that_the_cache_lacks_reads_as_zeros():
    cache, out = torch.ones(2, BLOCK, 1, 4).npu(), torch.full((2, 28, 1, 4), 7.0).npu()
    table, lengths = on_npu((torch.tensor([[5, 1, -1]]).int(), torch.tensor([99]).int()))
    torch_npu.npu_gather_pa_kv_cache(cache, cache, table, lengths, *out)
    assert out[1, :, 0, 0].tolist() == [0] * 8 + [1] * 8 + [0] * 12


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_merged_parts_are_the_whole_attention(dtype):
    q, (k, v) = torch.randn(3, 2, 8), torch.randn(2, 9, 2, 8)
    parts = [attend(q, keys, values) for keys, values in zip(k.split(4), v.split(4), strict=True)]
    parts += [
        (torch.full((3, 2, 8), torch.nan), torch.full((3, 2, 1), mark)) for mark in (torch.inf, -torch.inf)
    ]
    given = on_npu(
        ([lse.flatten().float() for _, lse in parts], [x.flatten(0, 1).to(dtype) for x, _ in parts])
    )
    output, lse = torch_npu.npu_attention_update(*given, 1)
    whole = attend(q, k, v)
    assert_near(output, whole[0].flatten(0, 1))
    assert_near(lse, whole[1].flatten())
    assert output.dtype == dtype and torch_npu.npu_attention_update(*given, 0)[1] is None
    with pytest.raises(RuntimeError, match="the same parts"):
        torch_npu.npu_attention_update(given[0][1:], given[1], 0)
