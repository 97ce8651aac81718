import torch

from fused.calls import GROUP, bf16, f16, f32, i32, i64, numbers, ones, ops, pair, vary, with_value

OPTIONS = {
    "npu::dropout_with_byte_mask": {"p": 0.5, "train": False},
    "npu::batch_norm_reduce": {"eps": 1e-5},
    "npu::npu_renorm_backward": {"p": 2.0, "dim": 0, "maxnorm": 1.0},
}
SIZES = {
    **{f"npu::npu_group_norm_swish{end}": {"channels": 6, "num_groups": 3} for end in ("", "_grad")},
    **{
        f"npu::npu_batch_gather_matmul{end}": dict.fromkeys(["columns", "width", "added", "rank"], 16)
        for end in ("", "_")
    },
}
OPTIONS["npu::npu_group_norm_swish_grad"] = {"grad_input_mask": [True] * 3}
SPLITS = {
    **dict.fromkeys(["fast_gelu", "npu_fast_gelu", "npu_fast_gelu_backward"], (2,)),
    **dict.fromkeys(
        ["npu_rms_norm", "npu_rms_norm_backward", "npu_add_rms_norm", "npu_gemma_rms_norm"], (2,)
    ),
    **dict.fromkeys(["npu_swiglu", "npu_swiglu_backward", "npu_geglu", "npu_geglu_grad"], (4,)),
    **dict.fromkeys(["npu_cross_entropy_loss", "npu_cross_entropy_loss_backward"], (1, 0, 1)),
    **dict.fromkeys(["npu_gelu", "npu_mish", "npu_mish_backward", "npu_silu", "npu_silu_backward"], (2,)),
    **dict.fromkeys(["npu_gelu_mul", "npu_deep_norm", "npu_deep_norm_backward"], (2,)),
    **dict.fromkeys(["npu_add_layer_norm_backward", "npu_add_rms_norm_v2_functional"], (2,)),
    **{f"npu_softmax_cross_entropy_with_logits{end}": (1,) for end in ("", "_backward")},
    "npu_group_norm_swish": (1,),
    "batch_norm_reduce": (3,),
    "npu_layer_norm_eval": (1,),
    "npu_rotary_mul": (2, 2),
    "npu_rotary_mul_backward": (2,),
}


def written_by_hand():
    # The sums must be those of real values, or the variance may be negative.
    values = torch.randn(2, 3, 4)
    sums = {"mean": values.sum(1), "invstd": values.square().sum(1), "counts": torch.tensor([3.0, 3.0])}
    running = {"running_mean": torch.zeros(4), "running_var": torch.ones(4), "momentum": 0.1, "eps": 1e-5}
    yield "batch_norm_gather_stats_update", {"input": values[0].clone()} | sums | running
    factors = {"input": torch.randn(3, 4, 16), "weight": torch.randn(4, 16, 32)}
    yield "npu_transpose_batchmatmul", factors | {"perm_x1": [1, 0, 2], "batch_split_factor": 2}
    r = torch.randn
    turned = {"positions": torch.tensor([3, 0]), "query": r(2, 16), "key": r(2, 8), "cos_sin_cache": r(4, 8)}
    yield "npu_mrope", turned | {"head_size": 8}
    halves = {name: x.half() if x.is_floating_point() else x for name, x in turned.items()}
    yield "atb::_npu_rotary_embedding", halves | {"head_size": 8, "is_neox_style": True}
    yield (
        "npu_apply_rotary_pos_emb",
        {"query": r(2, 3, 4, 8), "key": r(2, 3, 2, 8), "cos": r(2, 3, 1, 8), "sin": r(2, 3, 1, 8)},
    )
    yield (
        "npu_interleave_rope",
        {"x": r(2, 3, 4, 8).half(), "cos": r(2, 1, 4, 8).half(), "sin": r(2, 1, 4, 8).half()},
    )
    yield "npu_mhc_pre", {"x": r(3, 2, 4).half(), "phi": r(8, 8), "alpha": r(3), "bias": r(8), "out_flag": 1}
    given = {"x": r(3, 2, 4).half(), "phi": r(8, 8), "alpha": r(3), "grad_h_in": r(3, 4).half()}
    given |= {"grad_h_post": r(3, 2), "grad_h_res": r(3, 2, 2), "inv_rms": r(3), "h_mix": r(3, 8)}
    yield "npu_mhc_pre_backward", given | {"h_pre": r(3, 2), "h_post": r(3, 2)}
    yield "npu_mhc_sinkhorn", {"x": r(3, 4, 4), "num_iters": 2, "out_flag": 1}
    yield "npu_mhc_sinkhorn_backward", {"grad_y": r(3, 4, 4), "norm": r(384), "sum": torch.rand(96) + 1}
    yield "npu_gelu_backward", {"grad_output": r(2, 1), "input": r(2, 4)}
    affine = {"weight": r(4), "bias": r(4)}
    yield "npu_group_norm_silu", {"input": r(2, 4, 3), "group": 2} | affine
    yield "npu_layer_norm_eval", {"input": r(2, 4), "normalized_shape": [4]} | affine
    yield "npu_linear", {"input": r(2, 3), "weight": r(4, 3), "bias": r(4)}
    yield "npu_bmmV2", {"input": r(2, 3, 4), "mat2": r(4, 5), "output_sizes": []}
    part = {"input": r(3, 8).half(), "weight": r(128, 8).half()}
    target = {"target": torch.tensor([5, 200, 130]), "vocab_start_index": 128, "vocab_end_index": 256}
    yield "npu_fused_linear_online_max_sum", part | target | {"return_logits": True}
    part |= {
        "grad": r(3),
        "target_mask": torch.tensor([249]).byte(),
        "masked_target": torch.tensor([0, 72, 2]),
    }
    yield "npu_fused_linear_cross_entropy_loss_with_max_sum_backward", part | {"softmax": r(3, 128)}


def turn_by_table(width):
    return ops.npu_mrope(numbers([0]), ones(1, width), ones(1, width), ones(1, width), width)


def turn_both(width=64, mode="half"):
    return ops.npu_apply_rotary_pos_emb(*ones(4, 1, 1, 1, width), "BSND", mode)


def mix(streams):
    weights = ones(2 * streams, streams * 16, dtype=f32), ones(2, dtype=f32), ones(2 * streams, dtype=f32)
    return ops.npu_mhc_pre(ones(1, streams, 16), *weights)


def product(inner=16, columns=16, **options):
    return ops.npu_transpose_batchmatmul(ones(1, 1, inner), ones(1, inner, columns), **options)


def norm(shape=(2, 16), dtype=f16, gamma=None, epsilon=1e-6):
    return ops.npu_rms_norm(ones(*shape, dtype=dtype), ones(shape[-1], dtype=gamma or dtype), epsilon)


def norm_backward(rows=2, dy=f16):
    return ops.npu_rms_norm_backward(
        ones(rows, 16, dtype=dy), ones(rows, 16), ones(16), ones(rows, 1, dtype=f32)
    )


def add_norm(gamma=f16, backward=False):
    x = ones(2, 16).requires_grad_()
    y = ops.npu_add_rms_norm(x, x, ones(16, dtype=gamma))[0]
    return y.backward(y.detach()) if backward else y


def rotate(shape=(1, 2, 4, 32), cos=(1, 1, 4, 32), sin=None, mode="half"):
    return ops.npu_rotary_mul(ones(*shape), ones(*cos), ones(*sin or cos), mode)


def wide_rotation(crossing, close, mode="half"):
    return with_value(lambda width: rotate((1, 1, 2, width), (1, 1, 2, width), mode=mode), crossing, close)


def entropy(samples=2, target=i64, weight=f32):
    targets = numbers([0] * samples, target)
    return ops.npu_cross_entropy_loss(ones(samples, 2), targets, ones(2, dtype=weight))


def entropy_backward(grad=f16, **options):
    return ops.npu_cross_entropy_loss_backward(ones(1, dtype=grad), ones(2, 2), numbers([0, 1]), **options)


def statistics(width=16):
    return ops.npu_fused_linear_online_max_sum(ones(1, width), ones(1, width), numbers([0]), 0, 1)


def vocabulary_gradients(words):
    given = ones(1, dtype=f32), ones(1, 8), ones(words, 8), numbers([0], torch.uint8), numbers([0])
    return ops.npu_fused_linear_cross_entropy_loss_with_max_sum_backward(
        *given, softmax=ones(1, words, dtype=f32)
    )


def adapt(rank=16):
    return ops.npu_batch_gather_matmul(ones(1, 16), ones(1, rank), ones(1, 1, 16, rank), numbers([0], i32))


def swish_backward(channels):
    x = ones(1, channels).requires_grad_()
    return ops.npu_group_norm_swish(x, 1, *ones(2, channels))[0].backward(x.detach())


CASES = {
    "npu_gelu_mul sizes": with_value(lambda width: ops.npu_gelu_mul(ones(1, width)), 1026, 1024),
    "npu_fused_linear_online_max_sum width": with_value(statistics, 65535, 65534),
    "npu_fused_linear_cross_entropy_loss_with_max_sum_backward sizes": with_value(
        vocabulary_gradients, 127, 128
    ),
    "npu_batch_gather_matmul sizes": with_value(adapt, 8, 16),
    "npu_group_norm_swish.backward channels": with_value(swish_backward, 4001, 4000),
    "npu_add_layer_norm gamma": with_value(
        lambda dtype: ops.npu_add_layer_norm(*ones(2, 1, 16), *ones(2, 16, dtype=dtype)), bf16, f32
    ),
    "npu_mrope widths": with_value(turn_by_table, 48, 32),
    "npu_apply_rotary_pos_emb shapes": vary(turn_both, "width", 96, 128),
    "npu_apply_rotary_pos_emb mode": vary(turn_both, "mode", "interleave", "half"),
    "npu_interleave_rope width": with_value(
        lambda width: ops.npu_interleave_rope(*ones(3, 1, 1, 1, width)), 32, 64
    ),
    "npu_mhc_sinkhorn sizes": with_value(lambda n: ops.npu_mhc_sinkhorn(ones(1, n, n, dtype=f32)), 5, 6),
    "npu_mhc_pre sizes": with_value(mix, 2, 4),
    "npu_gemma_rms_norm gamma": with_value(
        lambda dtype: ops.npu_gemma_rms_norm(ones(2, 16), ones(16, dtype=dtype)), f32, f16
    ),
    "npu_transpose_batchmatmul sizes": vary(product, "columns", 65536, 65520),
    "npu_transpose_batchmatmul turned-weight": vary(
        product, "perm_x1", [0, 1, 2], [1, 0, 2], perm_x2=[0, 2, 1]
    ),
    "npu_transpose_batchmatmul alignment": vary(product, "inner", 24, 32),
    "npu_rms_norm gamma": vary(norm, "gamma", bf16, f32),
    "npu_rms_norm gamma 310P": vary(norm, "gamma", f32, f16),
    "npu_rms_norm epsilon": vary(norm, "epsilon", -1e-6, 0.0),
    "npu_rms_norm width": vary(norm, "shape", (2, 15), (2, 16)),
    "npu_rms_norm rank": vary(norm, "shape", (1,) * 9, (1,) * 8),
    "npu_rms_norm bfloat16": vary(norm, "dtype", bf16, f32),
    "npu_rms_norm_backward dtypes": vary(norm_backward, "dy", f32, f16),
    "npu_rms_norm_backward empty": vary(norm_backward, "rows", 0, 1),
    "npu_add_rms_norm gamma": vary(add_norm, "gamma", f32, f16),
    "npu_add_rms_norm.backward gradient": vary(add_norm, "backward", True, False),
    "npu_swiglu alignment": with_value(lambda dim: ops.npu_swiglu(ones(2, 32), dim), 1, 0),
    "npu_swiglu rank": with_value(lambda rank: ops.npu_swiglu(ones(*[1] * rank, 64)), 8, 7),
    "npu_swiglu_backward dtypes": with_value(
        lambda dtype: ops.npu_swiglu_backward(ones(2, 32, dtype=dtype), ones(2, 64)), f32, f16
    ),
    "npu_geglu_grad form": with_value(
        lambda form: ops.npu_geglu_grad(ones(4), ones(8), ones(4), -1, form), 0, 1
    ),
    "npu_fast_gelu_backward dtypes": with_value(
        lambda dtype: ops.npu_fast_gelu_backward(ones(4, dtype=dtype), ones(4)), f32, f16
    ),
    "npu_rotary_mul rank": vary(rotate, "cos", (4, 32), (1, 1, 4, 32)),
    "npu_rotary_mul rank 310P": pair(rotate, {"shape": (4, 2, 32), "cos": (4, 1, 32)}, {}),
    "npu_rotary_mul tables": vary(rotate, "sin", (1, 2, 4, 32), (1, 1, 4, 32)),
    "npu_rotary_mul mode": vary(rotate, "mode", "interleave", "half"),
    "npu_rotary_mul width": wide_rotation(898, 896),
    "npu_rotary_mul width 950": wide_rotation(1026, 1024),
    "npu_rotary_mul interleaved-width": wide_rotation(898, 896, "interleave"),
    "npu_rotary_mul few-positions": vary(rotate, "shape", (2, 17, 4, 32), (2, 16, 4, 32)),
    # The default chip has 40 vector cores.
    "npu_rotary_mul unaligned": with_value(lambda n: rotate((2, 2, n, 16), (1, 1, n, 16)), 280, 400),
    "npu_rotary_mul layout": vary(rotate, "cos", (1, 2, 4, 32), (2, 1, 4, 32), shape=(2, 2, 4, 32)),
    "npu_rotary_mul one-row": vary(rotate, "shape", (2, 2, 4, 32), (2, 2, 1, 32), cos=(1, 1, 1, 32)),
    "npu_rotary_mul interleaved-layout": vary(
        rotate, "cos", (2, 4, 1, 32), (1, 4, 1, 32), shape=(2, 4, 2, 32), mode="interleave"
    ),
    "npu_cross_entropy_loss target": vary(entropy, "target", i32, i64),
    "npu_cross_entropy_loss weight": vary(entropy, "weight", f16, f32),
    "npu_cross_entropy_loss samples": vary(entropy, GROUP, 200001, 200000),
    "npu_cross_entropy_loss_backward dtypes": vary(entropy_backward, "grad", f32, f16),
    "npu_cross_entropy_loss_backward options": vary(
        entropy_backward, "reduction", "mean", "sum", ignore_index=0
    ),
}
MISSING = [(entropy, {"310P"}), (lambda: ops.dropout_with_byte_mask(ones(8), 0.5, True), {"950"})]
MISSING += [(statistics, {"310P", "950"}), (adapt, {"A3", "950"})]
