"""Attention for training over chosen blocks, over pairs, and with its lengths in tensors."""

import pytest
import torch

import torch_npu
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
        return torch_npu.npu_block_sparse_attention(*arranged(inputs), chosen.char().npu(), [50, 128], **options)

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

        results = attend(query[..., None, :], paths(key_ij, key_jk), paths(value_ij, value_jk), hidden[..., None, :], 0.3)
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
