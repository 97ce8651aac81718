"""The caches of latent attention, and sparse attention over them."""

import itertools

import pytest
import torch

import anypu.hifloat8
import torch_npu
from fused.checking import assert_near, on_npu
from fused.test_caches import BLOCK
from fused.test_inference import attend
from fused.test_positions import tables, turned_apart
from support import blocked_stream

bf16 = torch.bfloat16


def normed(x, gamma):
    return torch.nn.functional.rms_norm(x.double(), gamma.shape, gamma.double(), 1e-5)


def assert_cached(cache, slots, values, scale=None, nz=False):
    """The cache held zeros. A code may be the other of two near ones."""
    expected = torch.zeros(cache.numel() // cache.shape[-1], cache.shape[-1]).double()
    expected[slots[slots >= 0]] = (values if scale is None else (values * scale).clamp(-128, 127))[slots >= 0]
    expected, cache = expected.view(cache.shape), cache.cpu()
    if nz:
        piece = 32 // cache.itemsize
        expected = expected.flatten(2).unflatten(2, (-1, piece)).transpose(1, 2).reshape(cache.shape)
    if scale is None:
        assert_near(cache, expected)
    else:
        assert (cache - expected).abs().max() < 1


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("mode", ["Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"])
def test_norm_rope_and_cache(mode, quantized):
    kv, gamma, angles = (
        torch.randn(2, 1, 10, 96).half(),
        torch.randn(64).half(),
        torch.randn(2, 1, 10, 16).double(),
    )
    index = slots = torch.randperm(4 * BLOCK)[:20].index_fill(0, torch.tensor(3), -1)
    if mode == "Norm":
        index = torch.stack([torch.randperm(16)[:10], torch.arange(-1, 9)])
        slots = (index + torch.tensor([[0], [16]])).masked_fill(index < 0, -1).flatten()
    elif "BLK" in mode:
        index = torch.tensor([16, 0, -1, 24])
        slots = torch.tensor([*range(16, 24), 0, 1, *[-1] * 8, 24, 25])
    shape = (2, 1, 16) if mode == "Norm" else (4, BLOCK, 1)
    caches = [
        torch.zeros(*shape, width, dtype=torch.int8 if quantized else kv.dtype).npu() for width in (32, 64)
    ]
    scales = [torch.rand(width) * 80 if quantized else None for width in (32, 64)]
    given = on_npu((kv, gamma, *tables(angles, False, kv.dtype), index))
    options = on_npu({"k_rope_scale": scales[0], "c_kv_scale": scales[1]})
    with blocked_stream():
        results = torch_npu.npu_kv_rmsnorm_rope_cache(
            *given, *caches, **options, cache_mode=mode, is_output_kv=True
        )
    expected = turned_apart(kv[..., 64:], angles), normed(kv[..., :64], gamma)
    for which, values in enumerate(expected):
        assert results[which] is caches[which]
        assert_near(results[2 + which], values)
        assert_cached(caches[which], slots, values.flatten(0, 2), scales[which], "NZ" in mode)


MODES = [(0, 0), (1, 0), (1, 2), (2, 0), (2, 1)]


@pytest.mark.parametrize(
    ("version", "weights", "cached"),
    [(version, *mode) for version in (1, 2, 3) for mode in MODES if version > 1 or mode[0] < 2],
)
def test_prolog(version, weights, cached):
    def factor(name, *shape, quantized, axis=0):
        """Gives its values in float64."""
        values = torch.randn(shape).double() / shape[0] ** (0.5 - 0.5 * axis)
        if not quantized:
            given[name] = values.to(bf16)
            return given[name].double()
        scale = (values.abs().amax(axis, keepdim=True) / 127).float()
        given[name] = (values / scale).round().char()
        given["dequant_scale_" + name.replace("weight", "w").replace("token_", "")] = scale
        return given[name] * scale.double()

    angles, slots = torch.randn(5, 16).double(), torch.tensor([9, 2, -1, 31, 16])
    given = {
        "weight_uk": torch.randn(2, 16, 32).to(bf16) / 4,
        "cache_index": slots,
        "cache_mode": "PA_NZ" if cached else "PA_BSND",
    }
    given |= {"rmsnorm_gamma_cq": torch.rand(24).to(bf16), "rmsnorm_gamma_ckv": torch.rand(32).to(bf16)}
    given["rope_cos"], given["rope_sin"] = tables(angles, False, bf16)
    x = factor("token_x", 5, 40, quantized=weights == 2, axis=1)
    down = x @ factor("weight_dkv_kr", 40, 64, quantized=weights == 2)
    rank = normed(x @ factor("weight_dq", 40, 24, quantized=weights == 2), given["rmsnorm_gamma_cq"])
    factors = {"qc_qr_scale": 0.5, "kc_scale": 2.0} if version == 3 else {}
    rank = rank * factors.get("qc_qr_scale", 1)
    up = (rank @ factor("weight_uq_qr", 24, 96, quantized=weights > 0)).view(5, 2, 48)
    scales = (
        [None, torch.tensor([20.0]), torch.rand(1, 32) * 20][cached],
        torch.rand(1, 32) * 20 if cached == 2 else None,
    )
    given |= {"quant_scale_ckv": scales[0], "quant_scale_ckr": scales[1]}
    for name, scale in zip(("kv_cache", "kr_cache"), scales, strict=True):
        given[name] = torch.zeros(4, BLOCK, 1, 32, dtype=bf16 if scale is None else torch.int8)
    if version == 3:
        given |= factors | {
            "weight_quant_mode": weights,
            "kv_cache_quant_mode": cached,
            "query_quant_mode": int(cached == 1),
            "query_norm_flag": True,
        }
    given = on_npu(given)
    query, rope, *others = getattr(torch_npu, f"npu_mla_prolog_v{version}".removesuffix("_v1"))(**given)

    if cached == 1:
        steps = others[-1 if version == 2 else 0]
        query, rope = query * steps, rope * steps / 20
    assert_near(query, torch.einsum("tnd,ndl->tnl", up[..., :16], given["weight_uk"].cpu().double()), bf16)
    assert_near(rope, turned_apart(up[..., 16:], angles[:, None]), bf16)
    latent = normed(down[:, :32], given["rmsnorm_gamma_ckv"].cpu()) * factors.get("kc_scale", 1)
    assert_cached(given["kv_cache"], slots, latent, scales[0], cached > 0)
    assert_cached(given["kr_cache"], slots, turned_apart(down[:, 32:], angles), scales[1], cached > 0)
    if version == 3:
        assert_near(others[1] * others[2] if weights else others[1], rank, bf16)


class Batch:
    """Two sequences, in any of the layouts."""

    queries, keys = (70, 2), (75, 11)

    def __init__(self, layouts):
        self.query_layout, self.key_layout = layouts
        self.table = torch.randperm(20).view(2, 10).int()

    def packed(self, parts, layout):
        return (
            torch.cat(parts) if layout == "TND" else torch.nn.utils.rnn.pad_sequence(parts, batch_first=True)
        )

    def as_query(self, parts):
        return self.packed(parts, self.query_layout).npu()

    def as_key(self, parts):
        if self.key_layout != "PA_BSND":
            return self.packed(parts, self.key_layout).npu()
        cache = parts[0].new_ones(20, BLOCK, *parts[0].shape[1:])
        for blocks, part in zip(self.table, parts, strict=True):
            for block, rows in zip(blocks, part.split(BLOCK), strict=False):
                cache[block, : len(rows)] = rows
        return cache.npu()

    def results(self, result):
        if self.query_layout == "TND":
            return result.cpu().split(self.queries)
        return [rows[:count] for rows, count in zip(result.cpu(), self.queries, strict=True)]

    def options(self, word):
        def lengths(values, layout):
            return torch.tensor([*itertools.accumulate(values)] if layout == "TND" else values).int().npu()

        return {
            "actual_seq_lengths_query": lengths(self.queries, self.query_layout),
            f"actual_seq_lengths_{word}": lengths(self.keys, self.key_layout),
            "layout_query": self.query_layout,
            f"layout_{word}": self.key_layout,
            "block_table": self.table.npu() if self.key_layout == "PA_BSND" else None,
        }


def future(mode, queries, keys):
    return torch.ones(queries, keys).bool().triu(keys - queries + 1) & (mode == 3)


@pytest.mark.parametrize(
    "layouts", [("TND", "TND"), ("BSND", "BSND"), ("TND", "PA_BSND"), ("BSND", "PA_BSND")]
)
@pytest.mark.parametrize("mode", [0, 3])
class TestSparse:
    def test_the_indexers_pick_the_best_keys(self, layouts, mode):
        batch = Batch(layouts)
        q, k = (
            [torch.randint(-9, 9, (n, heads, 16)).char() for n in sizes]
            for sizes, heads in ((batch.queries, 3), (batch.keys, 1))
        )
        w, qs, ks = ([torch.randint(1, 5, x.shape[:2]).half() / 4 for x in like] for like in (q, q, k))
        plain = [[x * s[..., None] for x, s in zip(*pair, strict=True)] for pair in ((q, qs), (k, ks))]
        options = batch.options("key") | {"sparse_count": 12, "sparse_mode": mode}
        given = batch.as_query(plain[0]), batch.as_key(plain[1]), batch.as_query(w)
        with blocked_stream():
            indices, best = torch_npu.npu_lightning_indexer(*given, **options, return_value=True)
        given = batch.as_query(q), batch.as_key(k), batch.as_query(w), batch.as_query(qs), batch.as_key(ks)
        assert torch_npu.npu_quant_lightning_indexer(*given, 0, 0, **options).equal(indices)

        for query, key, weight, found, values in zip(
            *plain, w, batch.results(indices), batch.results(best), strict=True
        ):
            scores = torch.einsum(
                "in,inj->ij", weight.double(), (query.double() @ key[:, 0].double().T).relu()
            )
            scores = scores.masked_fill(future(mode, *scores.shape), -torch.inf)
            scores, order = torch.nn.functional.pad(scores, (0, 12), value=-torch.inf).sort(
                descending=True, stable=True
            )
            assert found[:, 0].equal(order.masked_fill(scores.isinf(), -1)[:, :12].int())
            assert values[:, 0].equal(scores[:, :12].half())

    @pytest.mark.parametrize("run", [1, 4])
    def test_attention_sees_only_the_picked_keys(self, layouts, mode, run):
        batch = Batch(layouts)
        q = [torch.randn(n, 2, 192).half() for n in batch.queries]
        codes = [torch.randint(-99, 99, (n, 1, 128)).char() for n in batch.keys]
        rope = [torch.randn(n, 1, 64).half() for n in batch.keys]
        scales = [2.0 ** torch.randint(-8, -5, (n, 1, 1)) for n in batch.keys]
        latent = [(x * scale).half() for x, scale in zip(codes, scales, strict=True)]
        # Each query picks the first run, one other, and nothing.
        picked = [
            torch.stack([torch.zeros(m), torch.randint(1, n // run, (m,)), -torch.ones(m)], 1).int()[:, None]
            for m, n in zip(batch.queries, batch.keys, strict=True)
        ]
        options = batch.options("kv") | {"sparse_block_size": run, "sparse_mode": mode, "attention_mode": 2}
        query, cache, indices = batch.as_query(q), batch.as_key(latent), batch.as_query(picked)
        options_with_rope = options | {"query_rope": query[..., 128:], "key_rope": batch.as_key(rope)}
        with blocked_stream():
            output, most, total = torch_npu.npu_sparse_flash_attention(
                query[..., :128], cache, cache, indices, 0.1, **options_with_rope, return_softmax_lse=True
            )
        packed = batch.as_key(
            [
                torch.cat([x.view(torch.int8) for x in token], 2)
                for token in zip(codes, rope, scales, strict=True)
            ]
        )
        quantized = torch_npu.npu_kv_quant_sparse_flash_attention(
            query, packed, packed, indices, 0.1, 2, 2, **options
        )

        results = map(batch.results, (output, quantized, (most + total.log()).squeeze(-3)))
        for query, value, tail, own, *found in zip(q, latent, rope, picked, *results, strict=True):
            hidden = (torch.arange(len(value))[:, None] // run != own).all(2) | future(
                mode, len(query), len(value)
            )
            expected, lse = attend(query, torch.cat([value, tail], 2), value, hidden, 0.1)
            for actual, wanted in zip(found, (expected, expected, lse[..., 0]), strict=True):
                assert_near(actual, wanted)


def test_sparse_attention_rounds_dequantized_keys_to_the_dtype_of_the_query():
    # The two scales differ by less than bfloat16 holds, so the keys tie and their values are averaged.
    codes, rope = torch.ones(1, 2, 1, 128).char(), torch.zeros(1, 2, 1, 64).bfloat16()
    scales = torch.tensor([1, 1.002]).view(1, 2, 1, 1)
    key = torch.cat([codes, rope.view(torch.int8), scales.view(torch.int8)], 3)
    value = codes * torch.tensor([2, 4]).char().view(1, 2, 1, 1)
    query, picked = torch.full((1, 1, 1, 192), 64.0).bfloat16(), torch.arange(2).int().view(1, 1, 1, 2)
    found = torch_npu.npu_kv_quant_sparse_flash_attention(
        *on_npu([query, key, value, picked]), 1.0, 2, 2, attention_mode=2
    )
    assert found.cpu().unique().tolist() == [3]


def test_sparse_attention_over_hifloat8():
    codes, rope, scale = (
        torch.randint(-8, 9, (1, 6, 1, 128)),
        torch.randn(1, 6, 1, 64).half(),
        torch.full((1, 6, 1, 1), 0.125),
    )
    packed = torch.cat(
        [anypu.hifloat8.encode(codes.float()), rope.view(torch.uint8), scale.view(torch.uint8)], 3
    )
    query, picked = torch.randn(1, 1, 2, 192).half(), torch.arange(6).int().view(1, 1, 1, 6)
    options = {"key_dtype": torch_npu.hifloat8, "value_dtype": torch_npu.hifloat8, "attention_mode": 2}
    found = torch_npu.npu_kv_quant_sparse_flash_attention(
        *on_npu([query, packed, packed, picked]), 0.1, 2, 2, **options
    )
    keys = torch.cat([codes / 8, rope], 3).double()[0, :, 0]
    assert_near(found, (query.double() @ keys.T * 0.1).softmax(-1) @ keys[:, :128])
