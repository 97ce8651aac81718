import torch

import torch_npu
from fused.calls import (
    bf16,
    f16,
    f32,
    i32,
    lazily,
    numbers,
    ones,
    ops,
    vary,
    with_value,
)

OPTIONS = {
    "anypu::dropout_attention": {"dropout": 0.3, "causal": True, "scale": 0.5},
    "anypu::dropout_attention_backward": {"dropout": 0.3, "causal": False, "scale": 0.5},
}
SIZES = {
    "npu::npu_scatter_pa_kv_cache": {
        "heads": 2,
        "width": 8,
        "value_width": 12,
        "pieces": 2,
        "value_pieces": 3,
    }
    | {"piece": 8},
    "anypu::dropout_attention": {"key_heads": 2},
    "anypu::dropout_attention_backward": {"key_heads": 2},
}
# It waits for its lengths.
UNSAMPLED = ["atb::npu_paged_cache_load"]
SPLITS = {
    "npu_fusion_attention": (2,),
    "npu_fusion_attention_grad": (1, 2),
    **dict.fromkeys(["npu_fusion_attention_v3", "npu_fusion_attention_grad_v3"], (2, 0)),
}


def in_second_version(arguments):
    renamed = {
        "actual_seq_lengths": "actual_seq_qlen",
        "actual_seq_lengths_kv": "actual_seq_kvlen",
        "num_heads": "num_query_heads",
        "scale": "softmax_scale",
        "softmax_lse_flag": "return_softmax_lse",
    }
    return {renamed.get(name, name): value for name, value in arguments.items()}


def infer_v2(*tensors, **options):
    return ops.npu_fused_infer_attention_score_v2(*tensors, **in_second_version(options))


def written_by_hand():
    r = torch.randn
    heads = {"query": r(2, 6, 4, 8), "key": r(2, 6, 2, 8), "value": r(2, 6, 2, 8)}
    causal = {"atten_mask": torch.ones(6, 6, dtype=torch.bool).triu(1), "scale": 0.5}
    yield "npu_fusion_attention", heads | {"head_num": 4, "input_layout": "BSND"} | causal
    given = {name: r(6, 2, 8) for name in ("query", "key", "value", "dy", "attention_in")}
    given |= {name: torch.rand(2, 4, 6, 8) + 3 for name in ("softmax_max", "softmax_sum")}
    given |= {"head_num": 4, "input_layout": "SBH", "pse": r(1, 4, 6, 6), "sink": r(4)}
    yield "npu_fusion_attention_grad", given

    def other_heads():
        return {name: r(tensor.shape) for name, tensor in heads.items()} | {"input_layout": "BSND"}

    yield "npu_fusion_attention_v3", other_heads() | {"head_num": 4, "sink": r(4)} | causal
    given = given | other_heads() | {"dy": r(2, 6, 4, 8), "attention_in": r(2, 6, 4, 8)}
    yield "npu_fusion_attention_grad", given
    yield "npu_fusion_attention_grad_v3", given | {"pse": r(2, 4, 6, 6)}

    paged = {"query": r(4, 4, 8), "key": r(4, 8, 16), "value": r(4, 8, 16), "input_layout": "TND"}
    paged |= {"block_table": torch.tensor([[2, 0], [1, -1]]).int(), "block_size": 8}
    paged |= {"actual_seq_lengths": [3, 4], "actual_seq_lengths_kv": [11, 5]}
    paged |= {"num_heads": 4, "num_key_value_heads": 2, "softmax_lse_flag": True}
    yield "npu_fused_infer_attention_score", paged
    yield "npu_fused_infer_attention_score.out", paged | {"out": [r(4, 4, 8), r(4, 4, 1)]}
    second = in_second_version(paged)
    yield "npu_fused_infer_attention_score_v2", second | {"learnable_sink": r(4)}
    yield "npu_fused_infer_attention_score_v2.out", second | {"out": [r(4, 4, 8), r(4, 4, 1)]}
    options = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BSND"}
    yield (
        "npu_prompt_flash_attention",
        {name: x.clone() for name, x in heads.items()} | options | {"atten_mask": causal["atten_mask"]},
    )
    yield (
        "npu_incre_flash_attention",
        halves(query=(2, 1, 4, 8), key=(2, 6, 2, 8), value=(2, 6, 2, 8)) | options,
    )
    yield from training_calls()
    yield from whole_score_calls()
    yield from cache_calls()
    yield from boosted_calls()


def halves(**shapes):
    return {name: torch.randn(shape).half() for name, shape in shapes.items()}


def integers(**lists):
    return {name: torch.tensor(values).int() for name, values in lists.items()}


def training_calls():
    def packed(*others):
        return halves(key=(6, 1, 8), value=(6, 1, 8), **dict.fromkeys(["query", *others], (6, 2, 8)))

    def statistics():
        return {name: torch.rand(6, 2, 8) + 3 for name in ("softmax_max", "softmax_sum")}

    options = {"head_num": 2, "input_layout": "TND"}
    options |= {name: torch.tensor([4, 6]) for name in ("actual_seq_qlen", "actual_seq_kvlen")}
    yield "npu_fusion_attention_v3", packed() | options
    options = options | {"keep_prob": 0.75, "seed": torch.tensor([1]), "offset": torch.tensor([0])}
    yield "npu_fusion_attention_grad_v3", packed("dy", "attention_in") | statistics() | options

    options = {"block_sparse_mask": torch.tensor([[[[1], [0]]] * 2] * 2).char(), "block_shape": [2, 128]}
    options |= {"actual_seq_lengths": [4, 2], "actual_seq_lengths_kv": [4, 2], "scale_value": 0.5}
    options |= {"q_input_layout": "TND", "kv_input_layout": "TND", "num_key_value_heads": 1}
    yield "npu_block_sparse_attention", packed() | options
    given = packed("d_out", "attention_out") | {"softmax_lse": torch.rand(6, 2, 1) + 3}
    yield "npu_block_sparse_attention_backward", given | options

    options = {"topk_indices": torch.randint(2, (6, 1, 1)).int(), "scale_value": 0.5, "head_num": 2}
    options |= {
        "select_block_size": 3,
        "select_block_count": 1,
        "actual_seq_qlen": [6],
        "actual_seq_kvlen": [6],
    }
    yield "npu_nsa_select_attention", packed() | options
    yield "npu_nsa_select_attention_grad", packed("grad", "attention_out") | statistics() | options

    given = {name: torch.randint(8, 16, (2, 2, 4, 8)).byte() for name in ("query", "key", "value")}
    given |= {f"d_scale_{letter}": torch.rand(2, 2, 1, 1) for letter in "qkv"}
    given |= {
        "head_num": 2,
        "input_layout": "BNSD",
        "query_dtype": torch_npu.hifloat8,
        "p_scale": torch.ones(1),
    }
    yield "npu_quant_fusion_attention", given
    more = {name: torch.rand(2, 2, 4, 1) + 9 for name in ("softmax_max", "softmax_sum")}
    more |= {"dy": given["key"].flip(3), "d_scale_dy": torch.rand(2, 2, 1, 1), "ds_scale": torch.ones(1)}
    yield (
        "npu_quant_fusion_attention_backward",
        given | more | {"attention_in": torch.randn(2, 2, 4, 8).bfloat16()},
    )


def whole_score_calls():
    r = torch.randn
    options = {"alpha": 0.5, "prob": 0.25, "dim": -1}
    yield "npu_dropout_with_add_softmax", {"input": r(2, 2, 4, 4), "x1": r(2, 2, 4, 4)} | options
    given = {"grad": r(2, 4), "mask": torch.randint(2, (128,)).byte(), "softmax_out": torch.rand(2, 4)}
    yield "npu_dropout_with_add_softmax_backward", given | options
    given = {"x": r(2, 3, 2, 4, 4), "atten_mask": r(3, 4, 4), "relative_pos_bias": r(2, 4, 4)}
    yield "npu_masked_softmax_with_rel_pos_bias", given
    given = {name: r(4, 8) for name in ("query", "key", "value")} | {"attn_mask": r(2, 2, 2, 2)}
    for name in ("query", "key", "value", "out_proj"):
        given |= {f"{name}_weight": r(8, 8), f"{name}_bias": r(8)}
    given |= {"dropout_mask": None, "attn_head_num": 2, "attn_dim_per_head": 4, "src_len": 2, "tgt_len": 2}
    yield "npu_multi_head_attention", given | {"dropout_prob": 0.25, "softmax_use_float": True}


def cache_calls():
    def tensors():
        return halves(key=(5, 2, 8), value=(5, 2, 8), key_cache=(3, 4, 2, 8), value_cache=(3, 4, 2, 8))

    table = [[2, 0], [1, -1]]
    yield "atb::_npu_reshape_and_cache", tensors() | integers(slot_indices=[3, -1, 0, 11, 4])
    yield (
        "npu_gather_pa_kv_cache",
        tensors() | integers(block_tables=table, seq_lens=[3, 2], seq_offset=[4, 0]),
    )
    yield "npu_gather_pa_kv_cache_functional", tensors() | integers(block_tables=table, seq_lens=[3, 2])
    yield "atb::npu_paged_cache_load.out", tensors() | integers(block_table=table, context_lens=[3, 2])


def boosted_calls():
    heads = {"num_heads": 4, "num_kv_heads": 2, "scale_value": 0.5}

    def listed(given):
        return given | {name: given[name].tolist() for name in given.keys() & {"seq_len", "context_lens"}}

    def paged(tokens=2):
        given = halves(
            query=(tokens, 4, 8), key_cache=(3, 4, 2, 8), value_cache=(3, 4, 2, 8), out=(tokens, 4, 8)
        )
        return given | integers(block_table=[[2, 0], [1, -1]], context_lens=[6, 3]) | heads

    def continued():
        return paged(3) | halves(mask=(8, 8)) | integers(seq_len=[2, 1])

    def packed(**mask):
        return (
            halves(query=(3, 4, 8), key=(3, 2, 8), value=(3, 2, 8), out=(3, 4, 8), **mask)
            | integers(seq_len=[2, 1])
            | heads
        )

    yield "atb::_npu_paged_attention", paged()
    given = paged() | {
        "k_descale": torch.rand(4),
        "v_descale": torch.rand(4),
        "quant_type": 3,
        "outdata_type": 1,
    }
    given |= {name: (given[name] * 3).char() for name in ("query", "key_cache", "value_cache")}
    yield "atb::_npu_paged_attention_quant", given
    yield "atb::_npu_paged_attention_v2.out", listed(paged())
    yield (
        "atb::_npu_paged_attention_mla",
        {k: x for k, x in paged().items() if k != "value_cache"} | {"mla_vheadsize": 8},
    )
    for name in ("paged_attention_splitfuse", "paged_attention_splitfuse_v2", "flash_attention_qlens"):
        yield f"atb::_npu_{name}", continued()
    yield "atb::_npu_flash_attention_prefix_v2.out", listed(continued())
    for name in ("", "_v3"):
        yield f"atb::_npu_flash_attention{name}", packed(mask=(4, 4))
    yield "atb::_npu_flash_attention_v2.out", listed(packed(mask=(4, 4)))
    for name in ("", "_v2"):
        yield f"atb::_npu_flash_attention_unpad{name}", packed()

    latent = halves(q_nope=(2, 4, 8), q_rope=(2, 4, 4), ctkv=(3, 4, 1, 8), k_rope=(3, 4, 1, 4))
    latent |= integers(block_tables=[[2, 0], [1, -1]]) | {
        "context_lens": [6, 3],
        "q_headnum": 4,
        "qk_scale": 0.5,
        "kv_headnum": 1,
    }
    name, ring = "atb::npu_multi_head_latent_attention", {"return_lse": True, "calc_type": "calc_type_ring"}
    yield name, latent
    yield f"{name}.out", latent | halves(output=(2, 4, 8))
    yield f"{name}.lse", latent | ring
    yield f"{name}.lse_out", latent | ring | halves(output=(2, 4, 8), lse=(2, 4, 1))


def attend(width=16, value_width=None, mask=None, **options):
    key = ones(2, 2, 4, width)
    mask = mask and ones(*mask, dtype=torch.bool)
    return ops.npu_fusion_attention(
        key, key, ones(2, 2, 4, value_width or width), 2, "BNSD", atten_mask=mask, **options
    )


def attend_packed(queries=(2, 5), keys=(2, 5), mask=(3, 3), **options):
    query, key, mask = ones(queries[-1], 1, 16), ones(keys[-1], 1, 16), mask and ones(*mask, dtype=torch.bool)
    lengths = {"actual_seq_qlen": list(queries), "actual_seq_kvlen": list(keys)}
    return ops.npu_fusion_attention(query, key, key, 1, "TND", atten_mask=mask, **lengths, **options)


def attend_backward(statistics=f32):
    x, most = ones(1, 1, 4, 16), ones(1, 1, 4, 8, dtype=statistics)
    return ops.npu_fusion_attention_grad(
        x, x, x, x, 1, "BNSD", softmax_max=most, softmax_sum=most, attention_in=x
    )


def learn_through_attention(bias):
    x = ones(1, 1, 4, 16).requires_grad_()
    y = ops.npu_fusion_attention(x, x, x, 1, "BNSD", ones(1, 1, 4, 4).requires_grad_(bias))[0]
    y.backward(y.detach())


def infer(width=64, heads=2, queries=2, dtype=f16, rope=None, block=None, layout="BNSD", operator=None):
    query, key = ones(1, heads, queries, width, dtype=dtype), ones(1, 1, block or 4, width, dtype=dtype)
    options = {"num_heads": heads, "num_key_value_heads": 1, "input_layout": layout}
    if rope:
        options |= {"query_rope": ones(1, heads, queries, rope), "key_rope": ones(1, 1, 4, rope)}
    if block:
        options |= {"block_table": numbers([[0]], i32), "block_size": block, "actual_seq_lengths_kv": [4]}
    return (operator or ops.npu_fused_infer_attention_score)(query, key, key, **options)


def infer_packed(width, mode=3, operator=None, **options):
    x, mask = ones(4, 1, width), ones(2048, 2048, dtype=torch.bool)
    lengths = {"actual_seq_lengths": [4], "actual_seq_lengths_kv": [4]}
    return (operator or ops.npu_fused_infer_attention_score)(
        x, x, x, atten_mask=mask, input_layout="TND", sparse_mode=mode, **lengths, **options
    )


def infer_masked(slots):
    cache, table = ones(slots // 128, 1, 128, 64), numbers([list(range(slots // 128))], i32)
    options = {
        "block_table": table,
        "block_size": 128,
        "actual_seq_lengths_kv": [slots],
        "input_layout": "BNSD",
    }
    mask = ones(1, 1, 1, slots, dtype=torch.bool).triu(4)
    return ops.npu_fused_infer_attention_score(ones(1, 1, 1, 64), cache, cache, atten_mask=mask, **options)


def scatter(dtype=f16, tokens=2):
    new, caches = ones(tokens, 1, 16, dtype=dtype), ones(2, 1, 2, 1, 16, dtype=dtype)
    return ops.npu_scatter_pa_kv_cache(
        new, new, *caches, numbers([0] + [-1] * (tokens - 1)), cache_mode="Norm"
    )


def attend_to_blocks(width=128, side=128, dtype=f16, backward=False):
    x = ones(1, 1, 4, width, dtype=dtype).requires_grad_(backward)
    layouts = {"q_input_layout": "BNSD", "kv_input_layout": "BNSD"}
    y = ops.npu_block_sparse_attention(x, x, x, ones(1, 1, 1, 1, dtype=torch.int8), [4, side], **layouts)[0]
    return y.backward(y.detach()) if backward else y


def select(size):
    key, lengths = ones(size, 1, 192), {"actual_seq_qlen": [size], "actual_seq_kvlen": [size]}
    chosen = numbers([[[0]]] * size, i32)
    return ops.npu_nsa_select_attention(key, key, ones(size, 1, 128), chosen, 1.0, 1, size, 1, **lengths)


def attend_to_pairs(rows):
    first, second = ones(1, 1, rows, 128, 32), ones(1, 1, 128, 128, 32)
    return ops.npu_fused_floyd_attention(first, first, first, second, second)


def project(length):
    x, weight = ones(length, 256), ones(256, 256) / 256
    given = x, x, x, weight, weight, weight, ones(1, 16, length, length), weight, *[None] * 5
    return ops.npu_multi_head_attention(*given, 16, 16, length, length, 0.0, True)


CASES = {
    "npu_block_sparse_attention sizes": vary(attend_to_blocks, "side", 64, 256),
    "npu_block_sparse_attention precision": vary(attend_to_blocks, "dtype", bf16, f16),
    "npu_block_sparse_attention_backward width": vary(attend_to_blocks, "width", 64, 128, backward=True),
    "npu_nsa_select_attention sizes": with_value(select, 8, 16),
    "npu_fused_floyd_attention sizes": with_value(attend_to_pairs, 8, 16),
    "npu_multi_head_attention sizes": with_value(project, 8, 16),
    "npu_dropout_with_add_softmax sizes": with_value(
        lambda width: ops.npu_dropout_with_add_softmax(*ones(2, 1, 32, 128, width), 1.0, 0.0, -1), 64, 128
    ),
    "npu_incre_flash_attention sizes": with_value(
        lambda width: ops.npu_incre_flash_attention(*ones(3, 1, 1, width)), 528, 512
    ),
    "npu_fusion_attention width": vary(attend, "width", 769, 768),
    "npu_fusion_attention value-width": vary(attend, "value_width", 17, 8),
    "npu_fusion_attention mask": vary(attend, "mask", (1, 2, 4, 4), (2, 1, 4, 4)),
    "npu_fusion_attention prefix-mask": vary(
        attend, "mask", (4, 4), (2, 1, 4, 4), sparse_mode=5, prefix=[1, 1]
    ),
    "npu_fusion_attention packed-mask": vary(attend_packed, "mask", (4, 4), (3, 3)),
    "npu_fusion_attention blind-queries": vary(
        attend_packed, "keys", (3, 5), (2, 6), mask=(2048, 2048), sparse_mode=3
    ),
    "npu_fusion_attention band": vary(attend, "pre_tockens", -1, 0, mask=(4, 4), next_tockens=0),
    "npu_fusion_attention pse": lazily(attend, "pse", lambda: ones(2, 1, 4, 4), lambda: ones(1, 2, 4, 4)),
    "npu_fusion_attention sink": lazily(attend, "sink", lambda: ones(2), lambda: ones(2, dtype=f32)),
    "npu_fusion_attention counts": with_value(
        lambda count: attend_packed(*[[0] * (count - 1) + [1]] * 2, mask=None), 2049, 2048
    ),
    "npu_fusion_attention_grad dtypes": vary(attend_backward, "statistics", f16, f32),
    "npu_fusion_attention.backward pse": vary(learn_through_attention, "bias", True, False),
    "npu_fused_infer_attention_score float32": vary(infer, "dtype", f32, bf16),
    "npu_fused_infer_attention_score width": vary(infer, "width", 576, 512),
    "npu_fused_infer_attention_score packed-width": vary(infer_packed, "mode", 2, 3, width=256),
    "npu_fused_infer_attention_score rope": vary(infer, "rope", 32, 64, width=128),
    "npu_fused_infer_attention_score latent-heads": vary(infer, "heads", 20, 16, width=512, rope=64),
    "npu_fused_infer_attention_score large-blocks": vary(infer, "block", 1152, 512),
    "npu_fused_infer_attention_score blocks": vary(infer, "queries", 2, 1, block=16),
    "npu_fused_infer_attention_score heads": vary(infer, "heads", 65, 64),
    "npu_fused_infer_attention_score long-mask": vary(infer_masked, "slots", 640, 512),
    "npu_fused_infer_attention_score one-query": vary(infer, "queries", 1, 2, layout="BNSD_BSND"),
    "npu_fused_infer_attention_score_v2 float32": vary(infer, "dtype", f32, bf16, operator=infer_v2),
    "npu_fused_infer_attention_score_v2 width": vary(infer, "width", 576, 512, operator=infer_v2),
    "npu_fused_infer_attention_score_v2 packed-width": vary(
        infer_packed, "mode", 2, 3, width=256, operator=infer_v2
    ),
    "npu_fused_infer_attention_score_v2 rope": vary(infer, "rope", 32, 64, width=128, operator=infer_v2),
    "npu_fused_infer_attention_score_v2 latent-heads": vary(
        infer, "heads", 20, 16, width=512, rope=64, operator=infer_v2
    ),
    "npu_fused_infer_attention_score_v2 large-blocks": vary(infer, "block", 1152, 512, operator=infer_v2),
    "npu_fused_infer_attention_score_v2 sink": lazily(
        infer_packed,
        "learnable_sink",
        lambda: ones(1),
        lambda: ones(1, dtype=bf16),
        width=64,
        operator=infer_v2,
    ),
    "npu_prompt_flash_attention float32": with_value(
        lambda dtype: ops.npu_prompt_flash_attention(*ones(3, 1, 2, 16, dtype=dtype)), f32, f16
    ),
    "npu_attention_update sizes": with_value(
        lambda parts: ops.npu_attention_update([ones(1, dtype=f32)] * parts, [ones(1, 8)] * parts, 0), 17, 16
    ),
    "npu_scatter_pa_kv_cache dtype": vary(scatter, "dtype", f32, torch.int8),
    "npu_scatter_pa_kv_cache tokens": vary(scatter, "tokens", 3, 2),
}
MISSING = [(attend, {"310P"})]
