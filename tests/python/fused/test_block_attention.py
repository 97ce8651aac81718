"""Attention for training over chosen blocks, over pairs, in 8 bits, and with a compressed bias."""

import pytest
import torch

import torch_npu
from anypu import hifloat8
from fused.checking import assert_near, check, leaf, on_npu
from fused.test_attention import COMPRESSED, attend


def halves(*shapes):
    return [leaf(*shape, dtype=torch.float16) for shape in shapes]


def attend_to_each(q, k, v, queries, keys, hidden):
    """On packed tokens. `hidden` has a mask for each sequence."""
    parts = zip(q.split(queries), k.split(keys), v.split(keys), hidden, strict=True)
    results = [attend(*(x.transpose(0, 1) for x in own), mask, 0.3) for *own, mask in parts]
    return [torch.cat(each, 1).transpose(0, 1) for each in zip(*results, strict=True)]


@pytest.mark.parametrize("layout", ["TND", "BNSD"])
def test_block_sparse_attention(layout):
    queries, keys = ([140, 3], [260, 130]) if layout == "TND" else ([140, 140], [260, 260])
    chosen = (torch.rand(2, 4, 3, 3) < 0.5).index_fill(3, torch.tensor(1), True)
    whole = ~chosen.repeat_interleave(50, 2).repeat_interleave(128, 3)
    hidden = [mask[:, :rows, :columns] for mask, rows, columns in zip(whole, queries, keys, strict=True)]
    options = {"q_input_layout": layout, "kv_input_layout": layout, "num_key_value_heads": 2}
    options |= {"scale_value": 0.3, "softmax_lse_flag": 1}
    if layout == "TND":
        options |= {"actual_seq_lengths": queries, "actual_seq_lengths_kv": keys}

    def arranged(tensors):
        return [x if layout == "TND" else x.unflatten(0, (2, -1)).transpose(1, 2) for x in tensors]

    def fused(*inputs):
        return torch_npu.npu_block_sparse_attention(
            *arranged(inputs), chosen.char().npu(), [50, 128], **options
        )

    def formula(*inputs):
        output, peak, total = attend_to_each(*inputs, queries, keys, hidden)
        return arranged([output, (peak + total.log())[..., :1]])

    check(fused, formula, *halves((sum(queries), 4, 8), *[(sum(keys), 2, 8)] * 2))


@pytest.mark.parametrize("causal", [False, True])
def test_each_query_selects_its_blocks(causal):
    queries, keys = [40, 5], [64, 48]
    chosen = torch.stack([torch.zeros(45, 2), torch.randint(1, 3, (45, 2))], 2).int()
    hidden = []
    for own, count in zip(chosen.split(queries), keys, strict=True):
        seen = (own[..., None] == torch.arange(count) // 16).any(2).transpose(0, 1).repeat_interleave(2, 0)
        hidden.append(~(seen.tril() if causal else seen))
    options = {"actual_seq_qlen": [40, 45], "actual_seq_kvlen": [64, 112]}
    options["atten_mask"] = COMPRESSED.npu() if causal else None
    check(
        lambda *inputs: torch_npu.npu_nsa_select_attention(*inputs, chosen.npu(), 0.3, 4, 16, 2, **options),
        lambda *inputs: attend_to_each(*inputs, queries, keys, hidden),
        *halves((45, 4, 12), (112, 2, 12), (112, 2, 8)),
    )


def test_attention_over_the_paths_between_two_nodes():
    hidden = (torch.rand(2, 1, 3, 1, 5) < 0.4).index_fill(4, torch.tensor(0), False)

    def fused(*inputs):
        return torch_npu.npu_fused_floyd_attention(*inputs, atten_mask=hidden.npu(), scale_value=0.3)[::-1]

    def formula(query, key_ij, value_ij, key_jk, value_jk):
        def paths(first, second):
            """As [batch, heads, i, k, j, width]."""
            return first[:, :, :, None] + second.transpose(2, 3)[:, :, None]

        results = attend(
            query[..., None, :], paths(key_ij, key_jk), paths(value_ij, value_jk), hidden[..., None, :], 0.3
        )
        return [results[index].squeeze(4) for index in (0, 2, 1)]

    check(fused, formula, *halves((2, 2, 3, 4, 8), *[(2, 2, 3, 5, 8)] * 2, *[(2, 2, 5, 4, 8)] * 2))


def test_the_third_version_takes_its_lengths_in_tensors():
    sizes, totals = [5, 2], torch.tensor([5, 7])
    options = {"actual_seq_qlen": totals, "actual_seq_kvlen": totals, "softmax_layout": "TND"}
    options |= {"atten_mask": COMPRESSED.npu(), "sparse_mode": 3, "scale": 0.3}
    check(
        lambda *inputs: torch_npu.npu_fusion_attention_v3(*inputs, 4, "TND", **options),
        lambda *inputs: attend_to_each(*inputs, sizes, sizes, [COMPRESSED[:n, :n] for n in sizes]),
        *halves((7, 4, 8), (7, 2, 8), (7, 2, 8)),
    )


def test_the_third_version_compiles_whole_with_dropout():
    def fused(q, k, v):
        return torch_npu.npu_fusion_attention_v3(q, k, v, 2, "BNSD", keep_prob=0.5)[0]

    # With these values the output is the weights that dropout left.
    q, k, v = leaf(1, 2, 8, 8), leaf(1, 2, 8, 8), torch.eye(8).expand(1, 2, 8, 8).contiguous()
    given = on_npu((q, k, v))
    output = torch.compile(fused, backend="aot_eager", fullgraph=True)(*given)
    kept = output.cpu() != 0
    expected = (q.double() @ k.double().mT).softmax(-1) * kept * 2
    assert 0 < kept.sum() < kept.numel()
    assert_near(output, expected)
    found = torch.autograd.grad(output.square().sum(), given[:2])
    for actual, wanted in zip(found, torch.autograd.grad(expected.square().sum(), (q, k)), strict=True):
        assert_near(actual, wanted)


@pytest.mark.parametrize("layout", ["TND", "BSND"])
def test_the_last_rows_of_an_alibi_bias_stand_for_all(layout):
    sizes = [1030, 5] if layout == "TND" else [1030]
    places = torch.arange(1030)
    bias = -torch.tensor([0.5, 0.125])[:, None, None] * (places[:, None] - places).abs().sqrt()
    options = {"pse": bias[None, :, -1024:].npu(), "atten_mask": COMPRESSED.npu(), "scale": 0.3}
    if layout == "TND":
        options |= {"actual_seq_qlen": [1030, 1035], "actual_seq_kvlen": [1030, 1035]}

    def fused(*inputs, mode=2):
        inputs = [x if layout == "TND" else x[None] for x in inputs]
        return torch_npu.npu_fusion_attention(*inputs, 2, layout, sparse_mode=mode, **options)[0].squeeze(0)

    def formula(*inputs):
        parts = zip(*(x.transpose(0, 1).split(sizes, 1) for x in inputs), sizes, strict=True)
        return torch.cat(
            [attend(*x, COMPRESSED[:n, :n], 0.3, bias[:, :n, :n])[0] for *x, n in parts], 1
        ).transpose(0, 1)

    inputs = [leaf(sum(sizes), 2, 4) for _ in range(3)]
    check(fused, formula, *inputs)
    with pytest.raises(RuntimeError, match="needs causal attention"):
        fused(*on_npu(inputs), mode=4)


def in_hifloat8(values, scale=1):
    return hifloat8.decode(hifloat8.encode((values * scale).float())).double() / scale


def scaled_blocks(length, heads, block):
    """Codes as BSND, their scales, and their values as BNSD."""
    values, scales = torch.randn(1, heads, length, 8), torch.rand(1, heads, -(-length // block), 1) + 0.5
    whole = in_hifloat8(values) * scales.repeat_interleave(block, 2)[:, :, :length]
    return hifloat8.encode(values.transpose(1, 2).contiguous()).npu(), scales.npu(), whole


def test_attention_on_hifloat8():
    stored, scales, whole = zip(
        *(scaled_blocks(*x) for x in [(130, 2, 128), (520, 1, 256), (520, 1, 512)]), strict=True
    )
    scales = {f"d_scale_{letter}": scale for letter, scale in zip("qkv", scales, strict=True)}
    found = torch_npu.npu_quant_fusion_attention(
        *stored, 2, "BSND", **scales, scale=0.3, query_dtype=torch_npu.hifloat8
    )
    output, peak, total = attend(*whole, scale=0.3)
    assert found[0].dtype == torch.bfloat16
    assert_near(found[0].transpose(1, 2), output)
    assert_near(found[1] + found[2].log(), (peak + total.log())[..., :1])


def test_the_gradient_on_hifloat8_rounds_between_its_products():
    shapes = [(520, 2), (6, 1), (6, 1), (520, 2)]
    stored, scales, (q, k, v, dy) = zip(*(scaled_blocks(*shape, 512) for shape in shapes), strict=True)
    output, peak, total = attend(q, k, v, scale=0.3)
    given = {
        "softmax_max": peak[..., :1],
        "softmax_sum": total[..., :1],
        "attention_in": output.transpose(1, 2),
    }
    given |= {"p_scale": torch.tensor([15]), "ds_scale": torch.tensor([3.5])}
    given = {name: x.float().npu() for name, x in given.items()} | {"query_dtype": torch_npu.hifloat8}
    found = torch_npu.npu_quant_fusion_attention_backward(
        *stored, 2, "BSND", *scales, **given, scale_value=0.3
    )
    weights = (q @ k.mT * 0.3).softmax(3)
    dscores = in_hifloat8(weights * (dy @ v.mT - (dy * output).sum(3, keepdim=True)), 3.5) * 0.3
    expected = (
        dscores @ k,
        *((x.mT @ y).sum(1, keepdim=True) for x, y in [(dscores, q), (in_hifloat8(weights, 15), dy)]),
    )
    for actual, wanted in zip(found, expected, strict=False):
        assert_near(actual.transpose(1, 2), wanted)
