"""Inference attention with quantized queries, caches and results, left padding and a shared prefix."""

import pytest
import torch

import torch_npu
from fused.checking import assert_near, on_npu
from fused.families.attention import infer_v2
from fused.test_inference import attend
from torch_npu import npu_fused_infer_attention_score as infer

HEADS = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BSND"}


def tokens(queries, keys=9):
    return torch.randn(2, queries, 4, 16).half(), *torch.randn(2, 2, keys, 2, 16).half()


def codes(*shape):
    return torch.randint(-127, 128, shape).char()


def attend_each(q, k, v, scale=1.0):
    return torch.stack([attend(*own, scale=scale)[0] for own in zip(q, k, v, strict=True)])


def test_incremental_attention_over_an_int8_cache():
    q, (k, v), lengths = tokens(1)[0], codes(2, 2, 9, 2, 16), [9, 4]
    scale, offset = (torch.rand(2, 2, 16) / 50).half(), torch.randn(2, 2, 16).half()
    steps = on_npu({"antiquant_scale": scale, "antiquant_offset": offset})
    found = torch_npu.npu_incre_flash_attention(
        *on_npu((q, k, v)), **steps, **HEADS, actual_seq_lengths=lengths, scale_value=0.3
    )
    k, v = ((x.double() + offset[which]) * scale[which] for which, x in enumerate((k, v)))
    assert_near(found, attend_each(q, *([x[0], x[1, :4]] for x in (k, v)), 0.3))


@pytest.mark.parametrize("shape", [(1,), (4, 16)])
def test_an_int8_result(shape):
    given, scale, offset = tokens(3), torch.rand(shape) * 100 + 20, torch.randn(shape)
    expected = (attend_each(*given) * scale + offset).clamp(-128, 127)
    given, scale, offset = on_npu((given, scale, offset))
    for found in (
        infer(*given, **HEADS, quant_scale2=scale, quant_offset2=offset)[0],
        infer_v2(*given, **HEADS, quant_scale_out=scale, quant_offset_out=offset)[0],
        torch_npu.npu_prompt_flash_attention(*given, **HEADS, quant_scale2=scale, quant_offset2=offset),
    ):
        assert found.dtype == torch.int8 and (found.cpu() - expected).abs().max() < 0.51


def test_int8_queries():
    given = codes(2, 3, 4, 32), *codes(2, 2, 9, 2, 32)
    first, between, last = torch.tensor([[2.0**-14], [127], [2.0**-13]]).npu()
    found, _ = infer(*on_npu(given), **HEADS, dequant_scale1=first, quant_scale1=between, dequant_scale2=last)
    assert found.dtype == torch.float16
    assert_near(found, attend_each(*given, 2.0**-14) * 127 * 2.0**-13)


def test_left_padding_moves_the_tokens_and_the_mask():
    (q, k, v), queries, keys = tokens(5), [4, 2], [7, 3]
    hidden = (torch.rand(2, 5, 9) < 0.4).index_fill(2, torch.tensor(6), False)
    options = {
        "query_padding_size": torch.tensor([1]),
        "kv_padding_size": torch.tensor([2]),
        "atten_mask": hidden,
    }
    found, _ = infer(
        *on_npu((q, k, v)), **HEADS, **on_npu(options), actual_seq_lengths=queries, actual_seq_lengths_kv=keys
    )
    expected = torch.zeros(q.shape).double()
    for i in range(2):
        rows, columns = slice(4 - queries[i], 4), slice(7 - keys[i], 7)
        expected[i, rows] = attend(q[i, rows], k[i, columns], v[i, columns], hidden[i, rows, columns])[0]
    assert_near(found, expected)


def test_a_shared_prefix_comes_before_each_sequence():
    (q, k, v), prefixes = tokens(3), torch.randn(2, 1, 6, 2, 16).half()
    options = {"key_shared_prefix": prefixes[0].npu(), "value_shared_prefix": prefixes[1].npu()}
    found, _ = infer(
        *on_npu((q, k, v)), **HEADS, **options, actual_shared_prefix_len=[5], actual_seq_lengths_kv=[9, 2]
    )
    joined = [
        [torch.cat([first[0, :5], own]) for own in (x[0], x[1, :2])]
        for first, x in zip(prefixes, (k, v), strict=True)
    ]
    assert_near(found, attend_each(q, *joined))


def test_paged_attention_that_is_all_int8():
    q, (k, v), scales = (
        codes(2, 4, 32),
        codes(2, 2, 16, 2, 32),
        torch.rand(2, 4) / torch.tensor([[5000], [50]]),
    )
    out, table, lengths = (
        torch.empty(2, 4, 32).half().npu(),
        torch.tensor([[1], [0]]).int(),
        torch.tensor([16, 5]).int(),
    )
    torch_npu._npu_paged_attention_quant(
        *on_npu((q, k, v)), 2, 4, 0.3, table.npu(), lengths, 3, 1, *scales.npu(), out
    )
    expected = attend_each((q * scales[0, :, None])[:, None], *([x[1], x[0, :5]] for x in (k, v)), 0.3)
    assert_near(out, expected[:, 0] * scales[1, :, None])


def test_a_cache_of_4_bit_values():
    q, (k, v) = tokens(1)[0], torch.randint(-8, 8, (2, 2, 9, 2, 16))
    packed = [((x & 15).unflatten(3, (2, 8)) << torch.arange(0, 32, 4)).sum(4).int() for x in (k, v)]
    scales = torch.tensor([[0.125], [0.5]]).half().npu()
    found, _ = infer_v2(
        *on_npu((q, *packed)), **HEADS, dequant_scale_key=scales[0], dequant_scale_value=scales[1]
    )
    assert_near(found, attend_each(q, k / 8, v / 2))


@pytest.mark.parametrize("mode", [4, 5])
def test_scales_that_lie_in_the_blocks(mode):
    q, caches, table = tokens(1)[0], codes(2, 4, 32, 2, 16), torch.tensor([[3, 0], [1, -1]]).int()
    scales = torch.rand(2, 4, mode - 3, 32) / 50
    options = {"key_antiquant_scale": scales[0].squeeze(1), "value_antiquant_scale": scales[1].squeeze(1)}
    options |= {
        "key_antiquant_mode": mode,
        "value_antiquant_mode": mode,
        "block_table": table,
        "block_size": 32,
    }
    found, _ = infer(
        q.npu(), *caches.flatten(3).npu(), **HEADS, **on_npu(options), actual_seq_lengths_kv=[40, 7]
    )
    rows = (caches * scales.mT[..., None])[:, table].flatten(2, 3)
    assert_near(found, attend_each(q, *([x[0, :40], x[1, :7]] for x in rows)))


def test_latent_attention_in_int8_scales_the_rope_parts_too():
    q, k, scales = codes(2, 3, 4, 32), codes(2, 9, 2, 32), torch.rand(2, 3, 4) / 100
    q_rope, k_rope = ((torch.randn(*x.shape[:3], 8) * 50).bfloat16() for x in (q, k))
    options = {"query_rope": q_rope, "key_rope": k_rope, "dequant_scale_query": scales, "query_quant_mode": 3}
    options |= {"dequant_scale_key": torch.tensor([0.01]), "dequant_scale_value": torch.tensor([0.02])}
    found, _ = infer_v2(*on_npu((q, k, k)), **HEADS, **on_npu(options))
    assert found.dtype == torch.bfloat16
    whole = torch.cat([q, q_rope], 3).double() * scales[..., None], torch.cat([k, k_rope], 3).double() * 0.01
    assert_near(found, attend_each(*whole, k * 0.02))
