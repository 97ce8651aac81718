"""The gated delta rule and the causal convolution, from the vendor and as fla_npu offers them."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from fused.checking import assert_near, check, leaf, on_npu
from support import blocked_stream

bf16 = torch.bfloat16


@pytest.fixture(scope="module")
def fla():
    from fla_npu.ops import ascendc

    return ascendc


def tokens(count):
    q, k = F.normalize(torch.randn(2, count, 2, 8), dim=-1).to(bf16)
    return {
        "query": q,
        "key": k,
        "value": torch.randn(count, 4, 6).to(bf16),
        "beta": torch.rand(count, 4).to(bf16),
        "g": -torch.rand(count, 4),
    }


def delta_rule(state, given, first, count):
    """The outputs, and the state after each token. A step multiplies by decay * (I - beta k k^T)."""
    outputs, states, state = [], [], state.double()
    for t in range(first, first + count):
        q, k = (given[name][t].double().repeat_interleave(2, 0)[..., None] for name in ("query", "key"))
        beta, v = given["beta"][t].double()[:, None, None], given["value"][t].double()[..., None]
        decay = (
            (given["g"][t][:, None] + given.get("gk", torch.zeros(t + 1, 4, 8))[t])
            .double()
            .exp()
            .diag_embed()
        )
        state = state @ decay @ (torch.eye(8) - beta * k @ k.mT) + beta * v @ k.mT
        outputs.append((state @ q)[..., 0] * 0.5)
        states.append(state)
    return torch.stack(outputs), states


def integers(values):
    return torch.tensor(values).int().npu()


@pytest.mark.parametrize("dtype", [bf16, torch.float32], ids=str)
def test_a_prompt(fla, dtype):
    given, initial = tokens(71), torch.randn(2, 4, 6, 8).to(dtype)
    parts = [delta_rule(initial[0], given, 0, 70), delta_rule(initial[1], given, 70, 1)]
    expected = torch.cat([outputs for outputs, _ in parts]), torch.stack([states[-1] for _, states in parts])
    moved, state, lengths = on_npu(given), initial.npu(), integers([70, 1])
    with blocked_stream():
        found = [
            torch_npu.npu_chunk_gated_delta_rule(
                **moved, initial_state=state, actual_seq_lengths=lengths, scale=0.5
            )
        ]

    q, k, v, beta, g = (x[None] for x in moved.values())
    options = {"output_final_state": True, "cu_seqlens": (0, 70, 71), "scale": 0.5}
    output, final, *_ = fla.chunk_gated_delta_rule_fwd(
        q, k, v, g, beta, initial_state=state, layout="BSND", state_v_first=True, **options
    )
    found.append((output[0], final))
    options |= {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    by_heads = (x.transpose(1, 2) for x in (q * 4, k * 2, v))
    output, final, *_ = fla.chunk_gated_delta_rule_fwd(
        *by_heads, g, beta.float().logit(), initial_state=state.mT, **options
    )
    assert_near(output[0], expected[0])
    assert_near(final.mT, expected[1], bf16)
    for output, final in found:
        assert_near(output, expected[0])
        assert_near(final, expected[1])
    assert final.dtype == dtype and state.cpu().equal(initial)


@pytest.mark.parametrize("caller", ["vendor", "fla", "fla with a table", "fla with raw gates"])
def test_a_draft_leaves_a_state_for_each_token(fla, caller):
    given, cache = tokens(4) | {"gk": -torch.rand(4, 4, 8)}, torch.randn(7, 2, 4, 6, 8)
    options = {"actual_seq_lengths": integers([0, 3, 0, 1]), "ssm_state_indices": integers([5, 0, 3, 1])}
    options |= {"num_accepted_tokens": integers([2, 1, 1]), "scale": 0.5}
    moved, operator = on_npu(given), fla.recurrent_gated_delta_rule
    if caller == "vendor":
        operator, options["actual_seq_lengths"] = (
            torch_npu.npu_recurrent_gated_delta_rule,
            integers([3, 0, 1]),
        )
    elif caller == "fla with a table":
        options["ssm_state_indices"] = integers([[5, 0, 3], [-1, -1, -1], [1, 2, 4]])
    elif caller == "fla with raw gates":
        raw, rates, bias, logits = (
            torch.randn(4, 4).to(bf16),
            torch.randn(4),
            torch.randn(4),
            torch.randn(4, 4).to(bf16),
        )
        given |= {"g": -rates.exp() * F.softplus(raw + bias), "beta": logits.double().sigmoid()}
        given |= {name: F.normalize(given[name].double(), dim=-1) for name in ("query", "key")}
        moved |= on_npu({"g": raw, "beta": logits, "A_log": rates, "dt_bias": bias}) | {
            "key": moved["key"] * 8
        }
        options |= {name: True for name in inspect.signature(operator).parameters if name.startswith("use_")}
    buffer = cache.npu()
    with blocked_stream():
        output = operator(**moved, state=buffer[:, 0], **options)
    parts = [delta_rule(cache[0, 0], given, 0, 3), delta_rule(cache[1, 0], given, 3, 1)]
    cache[[5, 0, 3, 1], 0] = torch.stack(parts[0][1] + parts[1][1]).float()
    assert_near(output, torch.cat([outputs for outputs, _ in parts]))
    assert_near(buffer, cache)


def test_a_state_that_the_cache_lacks_raises():
    options = {"actual_seq_lengths": integers([1]), "ssm_state_indices": integers([2]), "scale": 1.0}
    torch_npu.npu_recurrent_gated_delta_rule(
        **on_npu(tokens(1)), state=torch.zeros(2, 4, 6, 8).npu(), **options
    )
    with pytest.raises(RuntimeError, match="holds 2, but state has 2 rows"):
        torch.npu.synchronize()


def convolved(x, weight, bias):
    padded = F.pad(x.double().T, (len(weight) - 1, 0))
    return F.silu(F.conv1d(padded, weight.double().T[:, None], bias.double(), groups=x.shape[1])).T


@pytest.mark.parametrize("taps", [2, 4])
def test_a_convolution_in_pieces_is_the_whole_one(fla, taps):
    x, weight, bias = torch.randn(12, 32).half(), torch.randn(taps, 32).half(), torch.randn(32).half()
    expected, (x, weight, bias) = convolved(x, weight, bias), on_npu((x, weight, bias))
    states = torch.ones(4, 2, taps + 1, 32).half().npu()[:, 0]

    def prompt(first, end, **options):
        """The second sequence is padding."""
        given = (
            integers([0, end - first, end - first + 1]),
            integers([2, 0]),
            torch.tensor([first > 0, True]).npu(),
        )
        return fla.causal_conv1d_fn(x[first : end + 1], weight, bias, states, *given, **options)

    def step(rows, **options):
        return fla.causal_conv1d_update(rows, states, weight, bias, "silu", integers([2]), **options)

    pieces = [
        prompt(0, 1)[:-1],
        prompt(1, 5, head_num=2).transpose(0, 1).flatten(1)[:-1],
        step(x[5:6].clone()),
    ]
    # Two of the three drafted tokens are accepted, and then all.
    wrong = torch.cat([x[6:8], x[:1]])
    pieces.append(step(wrong, num_accepted_tokens=integers([1]), query_start_loc=integers([0, 3]))[:2])
    pieces.append(
        step(x[None, 8:11], num_accepted_tokens=integers([2]), out=torch.empty_like(x[None, 8:11]))[0]
    )
    pieces.append(step(x[11:].clone(), num_accepted_tokens=integers([3])))
    assert_near(torch.cat(pieces), expected)
    assert states[[0, 1, 3]].eq(1).all()


@pytest.mark.parametrize("backwards", [False, True])
def test_an_lstm_layer_is_pytorchs(backwards):
    def layer(x, weight, bias, h, c):
        flags = True, 1, 0.0, True, False, False, False, backwards
        y, _, cells = torch_npu.npu_lstm(x, weight, bias, bias[:0], h, c, *flags)[:3]
        return y, cells[0 if backwards else -1]

    def formula(x, weight, bias, h, c):
        weights = [weight[:3].T, weight[3:].T, bias, 0 * bias]
        y, _, c = torch.lstm(x.flip(0) if backwards else x, (h, c), weights, True, 1, 0.0, True, False, False)
        return y.flip(0) if backwards else y, c[0]

    check(layer, formula, leaf(4, 2, 3), leaf(8, 20), leaf(20), leaf(1, 2, 5), leaf(1, 2, 5))


def test_an_lstm_cell_and_a_gru_layer_are_pytorchs():
    check(
        lambda *given: torch_npu.npu_lstm_cell(*given)[1:3],
        lambda x, w_ih, w_hh, h, c, *biases: torch.lstm_cell(x, (h, c), w_ih.T, w_hh.T, *biases),
        *(leaf(*shape) for shape in [(2, 3), (3, 20), (5, 20), (2, 5), (2, 5), (20,), (20,)]),
    )
    flags = True, 1, 0.0, True, False, False
    check(
        lambda *given: torch_npu.npu_gru(*given, given[0][:0], *flags)[0],
        lambda x, h, w_ih, w_hh, *biases: torch.gru(x, h, [w_ih.T, w_hh.T, *biases], *flags)[0],
        *(leaf(*shape) for shape in [(4, 2, 3), (1, 2, 5), (3, 15), (5, 15), (15,), (15,)]),
    )


def causal(x, weight):
    """Over [tokens, channels]."""
    return F.conv1d(F.pad(x.T, (2, 0)), weight.T[:, None], groups=x.shape[1]).T


def test_the_masked_convolution():
    def formula(x, weight, mask):
        return torch.stack([causal(each, weight) for each in x.unbind(1)], 1) * mask.T[..., None]

    given = leaf(6, 2, 8, dtype=bf16), leaf(3, 8, dtype=bf16)
    check(torch_npu.npu_masked_causal_conv1d, formula, *given, mask=torch.rand(2, 6) > 0.3)


def int32s(*values):
    return torch.tensor(values).int().npu()


def test_a_cached_convolution_goes_on_after_the_accepted_tokens():
    x, weight, states = torch.randn(9, 8).half(), torch.randn(3, 8).half(), torch.ones(2, 4, 8).half().npu()
    expected = causal(x.double(), weight.double())
    expected[:2] = 0
    # A prompt, a draft whose last token is wrong, and what follows.
    draft = torch.cat([x[4:6], x[:1]])
    for first, part, accepted, valid in [(0, x[:4], None, 4), (4, draft, None, 2), (6, x[6:], int32s(2), 3)]:
        found = torch_npu.npu_fused_causal_conv1d(
            part.npu()[None].expand(2, -1, -1),
            weight.npu(),
            states,
            cache_indices=int32s(-1, 1),
            num_accepted_tokens=accepted if accepted is None else accepted.expand(2),
            num_computed_tokens=int32s(0, first),
            residual_connection=1,
            conv_mode="pangu",
        )
        assert_near(found[1, :valid], (expected + x)[first : first + valid])
    assert states[0].eq(1).all()


def test_a_cached_convolution_keeps_a_state_for_each_block():
    x, weight, states = torch.randn(11, 8).half(), torch.randn(3, 8).half(), torch.zeros(3, 2, 8).half().npu()
    for first, end in [(0, 3), (3, 11)]:
        found = torch_npu.npu_fused_causal_conv1d(
            x[first:end].npu(),
            weight.npu(),
            states,
            query_start_loc=int32s(0, end - first),
            cache_indices=int32s([2, 0, 1]),
            num_computed_tokens=int32s(first),
            block_size=4,
            block_idx_first_scheduled_token=int32s(0),
            block_idx_last_scheduled_token=int32s((end - 1) // 4),
            initial_state_idx=int32s(0),
        )
        assert_near(found, causal(x.double(), weight.double())[first:end])
    assert states.cpu().equal(torch.stack([x[6:8], x[9:], x[2:4]]))


def test_the_functional_rule_changes_a_copy_of_the_states():
    given = on_npu(tokens(3) | {"state": torch.randn(4, 4, 6, 8).to(bf16), "scale": 0.5})
    given |= {"actual_seq_lengths": int32s(2, 1), "ssm_state_indices": int32s(3, 0, 1)}
    output, states = torch_npu.npu_recurrent_gated_delta_rule_functional(**given)
    assert not states.equal(given["state"])
    assert output.equal(torch_npu.npu_recurrent_gated_delta_rule(**given)) and states.equal(given["state"])
