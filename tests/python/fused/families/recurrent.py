import torch

from fused.calls import bf16, f32, i32, numbers, ones, ops, vary


def written_by_hand():
    def r(*shape):
        return torch.rand(shape).bfloat16()

    def integers(*values):
        return torch.tensor(values).int()

    given = {
        "query": r(3, 2, 4),
        "key": r(3, 2, 4),
        "value": r(3, 4, 6),
        "beta": r(3, 4),
        "g": -torch.rand(3, 4),
        "scale": 0.5,
    }
    yield (
        "npu_chunk_gated_delta_rule",
        given | {"initial_state": r(2, 4, 6, 4), "actual_seq_lengths": integers(2, 1)},
    )
    cached = given | {"state": r(4, 4, 6, 4), "ssm_state_indices": integers(3, 0, 1)}
    yield "npu_recurrent_gated_delta_rule", cached | {"actual_seq_lengths": integers(2, 1)}
    yield "npu_recurrent_gated_delta_rule_functional", cached | {"actual_seq_lengths": integers(2, 1)}
    yield "anypu::recurrent_gated_delta_rule", cached | {"actual_seq_lengths": integers(0, 2, 1)}
    given = {"q": r(1, 3, 2, 4), "k": r(1, 3, 2, 4), "v": r(1, 3, 4, 6), "g": -r(1, 3, 4), "beta": r(1, 3, 4)}
    given |= {"initial_state": r(2, 4, 6, 4), "cu_seqlens": [0, 2, 3], "scale": 0.5}
    yield (
        "anypu::chunk_gated_delta_rule",
        given | {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True},
    )
    given = {"x": r(3, 16), "weight": r(4, 16), "bias": r(16), "conv_states": r(3, 3, 16), "out": r(3, 16)}
    given |= {
        "query_start_loc": integers(0, 2, 3),
        "cache_indices": integers(2, 1),
        "has_initial_state": None,
    }
    yield (
        "anypu::causal_conv1d",
        given | {"num_accepted_tokens": None, "continues": True, "silu": True, "skipped": [0]},
    )
    given = {"x": r(3, 16), "weight": r(3, 16), "conv_states": r(3, 2, 16)}
    yield (
        "npu_fused_causal_conv1d",
        given | {"query_start_loc": integers(0, 2, 3), "cache_indices": integers(2, 1)},
    )
    f, unused = torch.randn, torch.empty(0)
    flags = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "train": True}
    flags |= {"bidirectional": False, "batch_first": False, "input": f(1, 2, 3)}
    given = {"weight": f(5, 8), "bias": f(8), "seq_mask": unused, "h": f(1, 2, 2), "c": f(1, 2, 2)}
    yield "npu_lstm", flags | given | {"flag_seq": False, "direction": False}
    given = {"weight_input": f(3, 6), "weight_hidden": f(2, 6), "bias_input": f(6), "bias_hidden": f(6)}
    yield "npu_gru", flags | given | {"hx": f(1, 2, 2), "seq_length": unused}


def arguments(width):
    x, one = ones(1, 1, width, dtype=bf16), numbers([1], i32)
    return {"query": x, "key": x, "value": x, "beta": x[..., 0], "actual_seq_lengths": one, "scale": 1.0}


def prompt(width=16, dtype=bf16):
    return ops.npu_chunk_gated_delta_rule(
        **arguments(width), initial_state=ones(1, 1, width, width, dtype=dtype)
    )


def step(width=16, dtype=bf16):
    state = ones(1, 1, width, width, dtype=dtype)
    return ops.npu_recurrent_gated_delta_rule(
        **arguments(width), state=state, ssm_state_indices=numbers([0], i32)
    )


CASES = {
    "npu_chunk_gated_delta_rule sizes": vary(prompt, "width", 129, 128),
    "npu_chunk_gated_delta_rule state": vary(prompt, "dtype", f32, bf16),
    "npu_recurrent_gated_delta_rule sizes": vary(step, "width", 513, 512),
    "npu_recurrent_gated_delta_rule state": vary(step, "dtype", f32, bf16),
}
