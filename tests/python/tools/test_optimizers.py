"""The fused optimizers against their formulas, in float64 NumPy."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torch_npu import optim

norm = np.linalg.norm


def moments(state, grad):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * grad
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * grad**2
    return state["m"], state["v"]


def rmsprop_tf(p, g, state, step):
    state["square"] = 0.9 * state.get("square", 1) + 0.1 * g**2
    state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * g
    state["speed"] = 0.5 * state.get("speed", 0) + 0.1 * g / np.sqrt(
        state["square"] - state["mean"] ** 2 + 1e-10
    )
    return p - 0.01 * p - state["speed"]


def lamb(p, g, state, step):
    m, v = moments(state, g)
    update = m / (np.sqrt(v) + 1e-6) + 0.01 * p
    return p - 0.1 * min(norm(p), 10) / norm(update) * update


def bert_adam(p, g, state, step):
    m, v = moments(state, g * min(1, 1 / (norm(g) + 1e-6)))
    done = (step - 1) / 5
    return p - 0.1 * (done / 0.3 if done < 0.3 else (done - 1) / (0.3 - 1)) * (
        m / (np.sqrt(v) + 1e-6) + 0.01 * p
    )


def adamp(p, g, state, step):
    m, v = moments(state, g)
    update, decay = m / (np.sqrt(v / (1 - 0.999**step)) + 1e-8), 0.01
    for axes, width in ((1, p.shape[1]), ((0, 1), p.size)):
        if (abs((g * p).sum(axes)) / norm(g, axis=axes) / norm(p, axis=axes)).max() < 0.1 / math.sqrt(width):
            unit = p / norm(p, axis=axes, keepdims=True)
            update, decay = update - unit * (unit * update).sum(axes, keepdims=True), 0.001
            break
    return p * (1 - 0.1 * decay) - 0.1 / (1 - 0.9**step) * update


OWN_RULES = {
    "RMSpropTF": (rmsprop_tf, {"momentum": 0.5, "centered": True, "decoupled_decay": True}),
    "Lamb": (lamb, {}),
    "BertAdam": (bert_adam, {"warmup": 0.3, "t_total": 5}),
    "AdamP": (adamp, {}),
}
AS_PYTORCH = ["SGD", "Adam", "AdamW", "Adadelta", "RMSprop"]
CLASSES = {
    "RMSpropTF": optim.NpuFusedRMSpropTF,
    "Lamb": optim.NpuFusedLamb,
    "BertAdam": optim.NpuFusedBertAdam,
    "AdamP": optim.NpuFusedAdamP,
    "SGD": optim.NpuFusedSGD,
    "Adam": optim.NpuFusedAdam,
    "AdamW": optim.NpuFusedAdamW,
    "Adadelta": optim.NpuFusedAdadelta,
    "RMSprop": optim.NpuFusedRMSprop,
}


def make(name, weights):
    options = OWN_RULES.get(name, (None, {}))[1]
    return CLASSES[name](weights, lr=0.1, weight_decay=0.01, **options)


def take_step(optimizer, weight, step):
    # As after model.zero_grad(). Even steps have a scale-invariant loss, which AdamP projects.
    weight.grad = None
    shaped = weight if step % 2 else weight / weight.norm(dim=1, keepdim=True)
    (shaped * step).sin().sum().backward()
    grad = weight.grad.cpu().double().numpy()
    optimizer.step()
    return grad


@pytest.mark.parametrize("name", OWN_RULES)
def test_an_own_rule_follows_its_formula(name):
    weight, state = torch.randn(3, 4, device="npu", requires_grad=True), {}
    optimizer, expected = make(name, [weight]), weight.detach().cpu().double().numpy()
    for step in range(1, 6):
        expected = OWN_RULES[name][0](expected, take_step(optimizer, weight, step), state, step)
    assert_close(weight.cpu(), torch.from_numpy(expected).float(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", AS_PYTORCH)
def test_the_others_follow_pytorch_on_the_cpu(name):
    expected = torch.randn(3, 4, requires_grad=True)
    weight = expected.detach().npu().requires_grad_()
    optimizers = make(name, [weight]), getattr(torch.optim, name)([expected], lr=0.1, weight_decay=0.01)
    for step in range(1, 6):
        take_step(optimizers[0], weight, step), take_step(optimizers[1], expected, step)
    assert_close(weight.cpu(), expected)


@pytest.mark.parametrize("name", [*OWN_RULES, *AS_PYTORCH])
def test_state_resumes(name):
    weight = torch.randn(3, 4, device="npu", requires_grad=True)
    optimizer = make(name, [weight])
    take_step(optimizer, weight, 1)
    twin = weight.detach().clone().requires_grad_()
    resumed = make(name, [twin])
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    take_step(optimizer, weight, 2), take_step(resumed, twin, 2)
    assert_close(twin, weight, rtol=0, atol=0)


def test_buffers_combine_clip_and_keep_latecomers_out():
    weights = [torch.ones(size, device="npu", requires_grad=True) for size in (9, 16, 1)]
    optimizer = optim.NpuFusedSGD(weights, lr=1)
    assert isinstance(optimizer, optim.NpuFusedOptimizerBase)
    (weights[0].sum() + weights[1].sum()).backward()
    assert optimizer.clip_grad_norm_fused_(1).item() == 5
    weights[2].sum().backward()
    optimizer.step()
    assert_close(optimizer.get_combined_params(), [torch.full((25,), 0.8, device="npu"), None])
    assert weights[2].item() == 1
    optimizer.zero_grad()
    assert not optimizer.get_combined_grads()[0].any()
    with pytest.raises(ValueError, match="set_to_none"):
        optimizer.zero_grad(True)


def test_bfloat16_is_refused():
    weight = torch.ones(1, device="npu", dtype=torch.bfloat16, requires_grad=True)
    weight.sum().backward()
    with pytest.raises(TypeError, match="bfloat16"):
        optim.NpuFusedAdamW([weight]).step()


def test_groups_may_bring_the_only_learning_rate():
    weight = torch.ones(1, device="npu", requires_grad=True)
    assert optim.NpuFusedBertAdam([{"params": [weight], "lr": 2}]).param_groups[0]["lr"] == 2
    with pytest.raises(ValueError, match="needs its own"):
        optim.NpuFusedBertAdam([weight])
