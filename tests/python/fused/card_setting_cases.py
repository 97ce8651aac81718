"""Settings and helpers that the vendor's package refuses, on the default chip under --fail-on refused."""

import io
import pickle

import pytest
import torch

import torch_npu


def ones(*shape):
    return torch.ones(shape, device="npu")


def optimize(**options):
    torch.npu.NPUGraph().super_kernel_optimize(**options)


def save_in_the_old_format(value):
    torch.save({"value": value}, io.BytesIO(), _use_new_zipfile_serialization=False)


REFUSED = {
    "invalid npu option name.*Perhaps it is ACL_PRECISION_MODE": lambda: torch.npu.set_option(
        {"ACL_PRECISON_MODE": "must_keep_origin_dtype"}
    ),
    "negative value": lambda: torch.npu.set_op_timeout_ms(-1),
    "Overflow when unpacking": lambda: torch.npu.set_op_timeout_ms(2**32),
    "optimize_options must be dict": lambda: optimize(optimize_options="all"),
    "Invalid debug_options key: 'split_mode'": lambda: optimize(debug_options={"split_mode": 1}),
    r"\['split_mode'\] must be int": lambda: optimize(optimize_options={"split_mode": "1"}),
    r"\[1\] must be str": lambda: optimize(optimize_options={"dcci_after_kernel_end": ["a", 2]}),
    "key: 'all'": lambda: optimize(optimize_options={"aggressive_opt_strategies": {"all": 1}}),
    "non-empty string": lambda: torch.npu.super_kernel_scope_begin(" "),
    "NPUStorageImpl": lambda: save_in_the_old_format(ones(2)),
    "must be on NPU": lambda: torch_npu.utils.npu_combine_tensors([torch.ones(2)]),
    "must be contiguous": lambda: torch_npu.utils.npu_combine_tensors([ones(2, 3).t()]),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_card_refuses(words):
    with pytest.raises(RuntimeError, match=f"(?s)--fail-on refused.*{words}"):
        REFUSED[words]()


def test_a_card_takes_their_neighbours():
    torch.npu.set_option({"ACL_PRECISION_MODE": "must_keep_origin_dtype", "FORCE_ACLNN_OP_LIST": "index"})
    torch.npu.set_op_timeout_ms(2**32 - 1)
    options = {"split_mode": 1, "dcci_after_kernel_end": ["a"], "aggressive_opt_strategies": {}}
    optimize(optimize_options=options, debug_options={"debug_extend": ""})
    torch.npu.super_kernel_scope_begin("layer")
    save_in_the_old_format(torch.ones(2))
    torch.save(ones(2), io.BytesIO())
    assert pickle.loads(pickle.dumps(ones(2))).tolist() == [1, 1]
    assert torch.npu.is_bf16_supported(including_emulation=False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "is invalid"),
        ("", "Failed to parse user acl json"),
        ("[]", "lacks 'defaultDevice'"),
        ('{"defaultDevice": {"default_device": 0}}', "requires 'defaultDevice.default_device'"),
    ],
)
def test_the_toolkits_configuration_is_read_when_the_device_starts(tmp_path, monkeypatch, text, words):
    path = tmp_path / "acl.json"
    if text is not None:
        path.write_text(text)
    monkeypatch.setenv("TORCH_ACL_INIT_CONFIG_PATH", str(path))
    torch_npu.npu._settings.check_init_config.cache_clear()
    with pytest.raises(RuntimeError, match=words):
        torch.npu.set_device(0)
    path.write_text('{"defaultDevice": {"default_device": "0"}}')
    torch.npu.set_device(0)


def test_the_vendors_scaler_cannot_step_a_fused_optimizer():
    def step(scaler):
        weight = ones(2).requires_grad_()
        scaler.scale(weight.sum()).backward()
        scaler.step(torch.optim.SGD([weight], lr=1.0, fused=True))
        return weight.tolist()

    with pytest.raises(TypeError, match="unexpected keyword argument 'grad_scaler'"):
        step(torch.npu.amp.GradScaler())
    assert step(torch.npu.amp.GradScaler(enabled=False)) == [0, 0]


def test_determinism_is_not_switched_in_a_compiled_function():
    def switch(x):
        return torch.npu.disable_deterministic_with_backward(x + 1)

    assert switch(ones(2)).tolist() == [2, 2]
    with pytest.raises(AssertionError, match="forbidden callable"):
        torch.compile(switch, backend="eager")(ones(2))
