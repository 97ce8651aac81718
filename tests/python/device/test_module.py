"""The names of `torch.npu` that hold flags and facts."""

import pytest
import torch

import torch_npu
from support import ON_GPU


def test_torch_npu_is_one_module_under_both_names():
    from torch.npu.amp import GradScaler

    assert torch.npu is torch_npu.npu is torch.get_device_module()
    assert GradScaler is torch_npu.npu.amp.GradScaler
    assert [name for name in torch.npu.__all__ if not hasattr(torch.npu, name)] == []


def test_properties_follow_the_options():
    properties = torch.npu.get_device_properties(device_name="npu:1")
    assert (properties.name, properties.total_memory, properties.major) == ("generic", 4 * 2**30, None)
    assert properties.uuid.bytes != torch.npu.get_device_properties(0).uuid.bytes


def test_a_capability_exists_only_when_claimed(monkeypatch):
    with pytest.warns(UserWarning, match="no capability"):
        assert torch.npu.get_device_capability() is None
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", "9.0")
    assert torch.npu.get_device_capability() == (9, 0)


def test_flags_behave_as_on_a_card():
    torch.npu.matmul.allow_tf32 = True
    assert torch.npu.matmul.allow_tf32 is None
    with torch.npu.aclnn.flags(allow_hf32=False):
        assert torch.npu.conv.allow_hf32 is False
    assert torch.npu.conv.allow_hf32 is not ON_GPU
    torch.npu.config.allow_internal_format = False
    assert not hasattr(torch.npu.config, "allow_internal_format")
    with pytest.raises(TypeError, match="CubeMathType"):
        torch.npu.matmul.cube_math_type = 3


def test_options_are_checked_and_stored():
    torch.npu.set_option({"MM_BMM_ND_ENABLE": "disable", "UNKNOWN": 1})
    assert not torch.npu.get_mm_bmm_format_nd()
    torch.npu.set_mm_bmm_format_nd()
    with pytest.raises(ValueError, match=r"value of ACL_OP_DEBUG_LEVEL should be in .'0', '1'"):
        torch.npu.set_option({"ACL_OP_DEBUG_LEVEL": 9})


def test_what_needs_a_card_says_so():
    with pytest.raises(
        RuntimeError, match=r"hardware counters\n\[ERROR\] .* ERR00007 PTA feature not supported"
    ):
        torch.npu.utilization()
