"""The attention operators of `torch.ops.atb`."""

import pytest
import torch

import torch_npu
from fused.checking import assert_near, on_npu
from fused.test_caches import BLOCK, alternating, in_nz
from fused.test_inference import attend, hidden_by
from support import blocked_stream

HEADS = {"num_heads": 4, "num_kv_heads": 2, "scale_value": 0.3}
each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
each_layout = pytest.mark.parametrize("arrange", [torch.clone, in_nz])


def lengths(values):
    return torch.tensor(values).int()


class Paged:
    """Three sequences in shuffled blocks."""

    keys = (19, 1, 8)

    def __init__(self, queries, dtype, arrange):
        self.queries = queries
        self.query = torch.randn(sum(queries), 4, 32).to(dtype)
        self.caches, self.table = (
            torch.randn(2, 9, BLOCK, 2, 32).to(dtype),
            torch.randperm(9).view(3, 3).int(),
        )
        key, value = alternating(*map(arrange, self.caches))
        self.given = on_npu({"query": self.query, "block_table": self.table}) | HEADS
        self.given |= {"key_cache": key, "value_cache": value}

    def run(self, operator, width=32, **options):
        out = torch.empty(len(self.query), 4, width, dtype=self.query.dtype, device="npu")
        with blocked_stream():
            operator(**self.given | options, out=out)
        return out

    def expected(self, causal=False, bias=None, value=lambda k, v: v):
        parts = []
        for index, (q, length) in enumerate(zip(self.query.split(self.queries), self.keys, strict=True)):
            k, v = self.caches[:, self.table[index]].flatten(1, 2)[:, :length]
            hidden = hidden_by(3, len(q), length, 0, 0) if causal else None
            parts.append(
                attend(q, k, value(k, v), hidden, 0.3, 0 if bias is None else bias[index][..., :length])[0]
            )
        return torch.cat(parts)


@each_half
@each_layout
def test_decoding(dtype, arrange):
    case = Paged([1, 1, 1], dtype, arrange)
    for context in (lengths(case.keys), lengths(case.keys).npu()):
        out = case.given["query"]
        workspace = torch_npu._npu_paged_attention_get_workspace(**case.given, context_lens=context, out=out)
        assert_near(
            case.run(torch_npu._npu_paged_attention, context_lens=context, workspace=workspace),
            case.expected(),
        )

    bias = torch.randn(3, 4, 1, 20).to(dtype)
    options = {"context_lens": case.keys, "mask": bias.npu(), "mask_type": 2}
    assert torch_npu.atb._npu_paged_attention_v2_get_workspace(**case.given, **options, out=out).numel() > 0
    assert_near(case.run(torch_npu.atb._npu_paged_attention_v2, **options), case.expected(bias=bias))

    del case.given["value_cache"]
    latent = case.run(
        torch_npu._npu_paged_attention_mla, 16, context_lens=lengths(case.keys), mla_vheadsize=16
    )
    assert_near(latent, case.expected(value=lambda k, v: k[..., :16]))


def test_host_lengths_are_those_of_the_call():
    case = Paged([1, 1, 1], torch.float16, torch.clone)
    out, context = torch.empty_like(case.given["query"]), lengths(case.keys)
    with blocked_stream():
        torch_npu._npu_paged_attention(**case.given, context_lens=context, out=out)
        context.fill_(1)
    assert_near(out, case.expected())


@each_half
@each_layout
def test_continuing_a_prompt(dtype, arrange):
    case = Paged([5, 1, 8], dtype, arrange)
    both = {"seq_len": lengths(case.queries), "context_lens": lengths(case.keys)}
    compressed = torch.ones(128, 128, dtype=dtype).triu(1).npu()
    for operator in (torch_npu._npu_flash_attention_qlens, torch_npu._npu_paged_attention_splitfuse_v2):
        assert_near(case.run(operator, mask=compressed, **both), case.expected(causal=True))
    listed = {name: values.tolist() for name, values in both.items()}
    assert_near(
        case.run(torch_npu.atb._npu_flash_attention_prefix_v2, mask=compressed, **listed),
        case.expected(causal=True),
    )

    rows = torch.randn(16, 32).to(dtype)
    mask = rows if arrange is torch.clone else in_nz(rows[None, :, None])
    found = case.run(torch_npu._npu_paged_attention_splitfuse, mask=mask.npu(), **both)
    assert_near(found, case.expected(bias=rows[:14].split(case.queries)))


@each_half
@pytest.mark.parametrize("flat", [False, True])
def test_a_first_prompt(dtype, flat):
    sizes = [5, 1, 18]
    q, (k, v) = torch.randn(24, 4, 16).to(dtype), torch.randn(2, 24, 2, 16).to(dtype)
    given = on_npu([x.flatten(1) if flat else x for x in (q, k, v)])

    def compare(operator, bias, **options):
        out = torch.empty_like(given[0])
        operator(*given, **{"seq_len": lengths(sizes)} | options, **HEADS, out=out)
        parts = zip(q.split(sizes), k.split(sizes), v.split(sizes), sizes, strict=True)
        assert_near(
            out.view(q.shape), torch.cat([attend(*x, None, 0.3, bias[..., :n, :n])[0] for *x, n in parts])
        )

    hidden = (torch.rand(32, 32) < 0.4).fill_diagonal_(False)
    mask = (hidden * (1 if dtype == torch.bfloat16 else -10000)).to(dtype)
    causal, slopes = torch.full((32, 32), -torch.inf).triu(1), torch.randn(4, 32, 32).to(dtype)
    compare(torch_npu._npu_flash_attention_unpad, torch.zeros(32, 32))
    compare(torch_npu._npu_flash_attention_unpad_v2, torch.zeros(32, 32), kernel_type=2)
    for arranged in (mask, mask.expand(3, -1, -1).clone(), in_nz(mask[None, :, None])):
        compare(torch_npu._npu_flash_attention, hidden * -1e9, mask=arranged.npu())
    compare(torch_npu._npu_flash_attention_v3, causal, mask=causal.to(dtype).npu())
    compare(torch_npu.atb._npu_flash_attention_v2, slopes, seq_len=sizes, mask=slopes.npu())


@each_layout
def test_latent_attention(arrange):
    q, cache = torch.randn(2, 4, 48).half(), torch.randn(6, BLOCK, 1, 48).half()
    table, sizes = torch.randperm(6).view(2, 3).int(), [20, 3]
    given = on_npu((*q.split(32, 2), *map(arrange, cache.split(32, 3)), table))
    given += (sizes, 4, 0.2, 1)
    keys = [cache[blocks].flatten(0, 1)[:length] for blocks, length in zip(table, sizes, strict=True)]
    parts = [attend(row[None], key, key[..., :32], None, 0.2) for row, key in zip(q, keys, strict=True)]
    expected = [torch.cat(results) for results in zip(*parts, strict=True)]

    operator, ring = torch_npu.atb.npu_multi_head_latent_attention, {"calc_type": "calc_type_ring"}
    output, lse = (torch.empty(x.shape).half().npu() for x in expected)
    assert_near(operator(*given), expected[0])
    assert_near(operator(*given, output=output.clone()), expected[0])
    assert operator(*given, False)[1] is None
    workspace = torch_npu.atb._npu_multi_head_latent_attention_get_workspace(*given, True, **ring)
    for results in (
        operator(*given, True, **ring),
        operator(*given, True, **ring, workspace=workspace, output=output, lse=lse),
    ):
        assert_near(results[0], expected[0])
        assert_near(results[1], expected[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_heads": 3}, "positive multiple"),
        ({"num_kv_heads": 4}, r"must be \[blocks, block_size, 4, 32\]"),
        ({"context_lens": lengths([1] * 4)}, "do not match the 4 lengths"),
        ({"context_lens": lengths([25, 1, 1])}, "no room for sequence 0"),
        ({"context_lens": torch.tensor([1, 1, 1])}, "must be int32"),
    ],
)
def test_mistakes_raise(change, message):
    case = Paged([1, 1, 1], torch.float16, torch.clone)
    with pytest.raises(RuntimeError, match=message):
        out = torch.empty_like(case.given["query"])
        torch_npu._npu_paged_attention(**case.given | {"context_lens": lengths(case.keys)} | change, out=out)
        torch.npu.synchronize()


@pytest.mark.parametrize(("kind", "power"), [(4, 1), (5, 0.5)])
def test_slopes_stand_for_a_bias_by_distance(kind, power):
    case, slopes = Paged([5, 1, 8], torch.float16, lambda cache: cache.flatten(2)), -torch.rand(4)
    sizes = zip(case.queries, case.keys, strict=True)
    distances = [
        (torch.arange(keys - count, keys)[:, None] - torch.arange(keys)).relu() for count, keys in sizes
    ]
    bias = [slopes[:, None, None] * each**power for each in distances]
    options = {"mask": torch.zeros(256, 256).half().npu(), "slopes": slopes.npu(), "mask_type": kind}
    found = case.run(
        torch_npu.atb._npu_flash_attention_prefix_v2, seq_len=case.queries, context_lens=case.keys, **options
    )
    assert_near(found, case.expected(causal=True, bias=bias))

    q, k, out = case.query[:8], case.caches[0, 0], found[:8]
    torch_npu.atb._npu_flash_attention_v2(*on_npu((q, k, k)), [8], **options, **HEADS, out=out)
    assert_near(out, attend(q, k, k, hidden_by(3, 8, 8, 0, 0), 0.3, bias[2])[0])
