import torch

from fused.calls import bf16, i32, numbers, ones, ops, vary, with_value


def prolog_arguments(make, hidden=16, rank=8, width=8, latent=16, rope=8):
    shapes = {"token_x": (2, hidden), "weight_dq": (hidden, rank), "weight_uq_qr": (rank, width + rope)}
    shapes |= {"weight_uk": (1, width, latent), "weight_dkv_kr": (hidden, latent + rope)}
    shapes |= {
        "rmsnorm_gamma_cq": (rank,),
        "rmsnorm_gamma_ckv": (latent,),
        "rope_sin": (2, rope),
        "rope_cos": (2, rope),
    }
    shapes |= {"kv_cache": (2, 4, 1, latent), "kr_cache": (2, 4, 1, rope)}
    return {name: make(*shape, dtype=bf16) for name, shape in shapes.items()}


def index_arguments(make, heads=8, width=128):
    return {
        "query_index": make(1, 2, heads, width),
        "key_index": make(1, 3, 1, width),
        "weights": make(1, 2, heads),
    }


def loss_arguments(make, sparse, heads=2, width=8, picked=2):
    key_heads = 1 if sparse else heads
    given = index_arguments(make) | {"query": make(1, 2, heads, width), "key": make(1, 3, key_heads, width)}
    shapes = dict.fromkeys(["softmax_max", "softmax_sum"], (1, key_heads, 2, heads // key_heads))
    if sparse:
        given["sparse_indices"] = make(1, 2, 1, picked).sign().int().clamp(min=0)
    else:
        shapes |= dict.fromkeys(["softmax_max_index", "softmax_sum_index"], (1, 1, 2))
    return (
        given
        # The largest scores must be no smaller than the real ones, or the exponentials overflow.
        | {
            name: make(*shape).float().abs() + (300 if "index" in name else 4)
            for name, shape in shapes.items()
        }
        | {"scale_value": 0.5}
    )


def calls_with_gradients(r):
    def places():
        return {"sparse_indices": torch.tensor([[[[0, 2]]] * 3]).int()}

    def attended():
        given = {"query": r(1, 3, 2, 8), "key": r(1, 4, 1, 8), "value": r(1, 4, 1, 8)}
        return given | places() | {"scale_value": 0.5, "sparse_block_size": 1, "attention_mode": 2}

    def scored():
        return {"query": r(1, 3, 2, 8), "key": r(1, 4, 1, 8), "weights": r(1, 3, 2)}

    yield "npu_sparse_flash_attention", attended() | {"return_softmax_lse": True}
    results = {name: torch.rand(1, 1, 3, 2) + 3 for name in ("softmax_max", "softmax_sum")}
    results |= {"d_out": r(1, 3, 2, 8), "out": r(1, 3, 2, 8)}
    yield "npu_sparse_flash_attention_grad", attended() | results
    yield "npu_lightning_indexer", scored() | {"sparse_count": 2, "return_value": True}
    yield "npu_lightning_indexer_grad", scored() | places() | {"dy": r(1, 3, 2)}


def written_by_hand():
    def r(*shape, dtype=torch.float16):
        return torch.randn(shape).to(dtype)

    def codes(*shape):
        return torch.randint(1, 60, shape).char()

    given = {
        "kv": r(2, 1, 1, 12),
        "gamma": r(8),
        "cos": r(2, 1, 1, 4),
        "sin": r(2, 1, 1, 4),
        "index": torch.tensor([5, 0]),
    }
    yield (
        "npu_kv_rmsnorm_rope_cache",
        given | {"k_cache": r(2, 4, 1, 4), "ckv_cache": r(2, 4, 1, 8), "cache_mode": "PA"},
    )
    for version in ("", "_v2", "_v3"):
        yield f"npu_mla_prolog{version}", prolog_arguments(r) | {"cache_index": torch.tensor([5, 0])}
    yield "npu_dense_lightning_indexer_softmax_lse", index_arguments(r)
    for name, sparse in [("dense", False), ("sparse", True)]:
        yield f"npu_{name}_lightning_indexer_grad_kl_loss", loss_arguments(r, sparse)

    def paged(word):
        lengths = {
            "actual_seq_lengths_query": torch.tensor([2, 3]).int(),
            f"actual_seq_lengths_{word}": torch.tensor([6, 3]).int(),
        }
        return lengths | {
            "block_table": torch.tensor([[2, 0], [1, -1]]).int(),
            "layout_query": "TND",
            f"layout_{word}": "PA_BSND",
        }

    given = {"query": r(3, 2, 8), "key": r(3, 4, 1, 8), "weights": r(3, 2), "sparse_count": 4}
    yield "npu_lightning_indexer", given | paged("key")
    given = given | {
        "query": codes(3, 2, 8),
        "key": codes(3, 4, 1, 8),
        "query_quant_mode": 0,
        "key_quant_mode": 0,
    }
    yield (
        "npu_quant_lightning_indexer",
        given | {"query_dequant_scale": r(3, 2), "key_dequant_scale": r(3, 4, 1)} | paged("key"),
    )
    picked = {"sparse_indices": torch.tensor([[[0, 2]]] * 3).int(), "scale_value": 0.5, "attention_mode": 2}
    given = {"query": r(3, 2, 8), "key": r(3, 4, 1, 8), "value": r(3, 4, 1, 8)}
    yield "npu_sparse_flash_attention", given | picked | paged("kv")
    yield from calls_with_gradients(r)
    given = {"query": r(3, 2, 192), "key": codes(3, 4, 1, 260), "value": codes(3, 4, 1, 128)}
    yield (
        "npu_kv_quant_sparse_flash_attention",
        given | picked | paged("kv") | {"key_quant_mode": 2, "value_quant_mode": 2},
    )


def cache(width=512):
    table, caches = ones(1, 1, 1, 64), (ones(1, 16, 1, 64), ones(1, 16, 1, width))
    return ops.npu_kv_rmsnorm_rope_cache(
        ones(1, 1, 1, width + 64), ones(width), table, table, numbers([0]), *caches, cache_mode="PA"
    )


def prolog(rank):
    return ops.npu_mla_prolog_v2(
        **prolog_arguments(ones, 1024, rank, 128, 512, 64), cache_index=numbers([0, 1])
    )


def index(width):
    return ops.npu_lightning_indexer(ones(1, 1, 8, width), ones(1, 2, 1, width), ones(1, 1, 8))


def attend(width=512, heads=2):
    key, rope = ones(1, 2, 1, width), {"query_rope": ones(1, 1, heads, 64), "key_rope": ones(1, 2, 1, 64)}
    return ops.npu_sparse_flash_attention(
        ones(1, 1, heads, width), key, key, numbers([[[[0]]]], i32), 1.0, **rope, attention_mode=2
    )


def index_backward(picked):
    given = ones(1, 1, 8, 128), ones(1, 2, 1, 128), ones(1, 1, picked), ones(1, 1, picked, dtype=i32)
    return ops.npu_lightning_indexer_grad(*given, ones(1, 1, 8))


def attend_backward(run):
    query, key, statistics = ones(1, 1, 2, 512), ones(1, 2, 1, 512), ones(2, 1, 1, 1, 2, dtype=torch.float)
    return ops.npu_sparse_flash_attention_grad(
        query, key, key, numbers([[[[0]]]], i32), query, query, *statistics, 1.0, run
    )


CASES = {
    "npu_lightning_indexer_grad sizes": vary(index_backward, "picked", 1024, 2048),
    "npu_sparse_flash_attention_grad sizes": vary(attend_backward, "run", 2, 1),
    "npu_dense_lightning_indexer_softmax_lse sizes": with_value(
        lambda heads: ops.npu_dense_lightning_indexer_softmax_lse(**index_arguments(ones, heads)), 4, 8
    ),
    "npu_dense_lightning_indexer_grad_kl_loss heads": with_value(
        lambda heads: ops.npu_dense_lightning_indexer_grad_kl_loss(**loss_arguments(ones, False, heads, 128)),
        16,
        32,
    ),
    "npu_sparse_lightning_indexer_grad_kl_loss heads": with_value(
        lambda picked: ops.npu_sparse_lightning_indexer_grad_kl_loss(
            **loss_arguments(ones, True, 32, 512, picked)
        ),
        512,
        1024,
    ),
    "npu_kv_rmsnorm_rope_cache widths": vary(cache, "width", 256, 512),
    "npu_mla_prolog_v2 sizes": vary(prolog, "rank", 64, 1536),
    "npu_lightning_indexer sizes": vary(index, "width", 64, 128),
    "npu_sparse_flash_attention widths": vary(attend, "width", 256, 512),
    "npu_sparse_flash_attention heads": vary(attend, "heads", 3, 4),
}
