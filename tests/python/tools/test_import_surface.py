"""docs/torch-npu.md is true, and the vendor's small conveniences behave."""

import pkgutil
import re

import pytest
import torch

import torch_npu
from fused import table
from support import ROOT, run_on

PAGE = (ROOT / "docs" / "torch-npu.md").read_text()
ROWS = re.findall(r"^\| (works|hint|unsupported|absent) \| `(\S+)` \| (.*?) \|", PAGE, re.MULTILINE)
LISTED = {
    f"{owner}.{name}": status for status, owner, names in ROWS for name in re.findall(r"`(\w+)`", names)
}


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def test_every_name_that_frameworks_use_exists():
    lines = (ROOT / "tests" / "data" / "names-that-frameworks-use.txt").read_text().splitlines()
    # As on a card, this one can be written and not read.
    assert [name for name in lines if name[0] != "#" and not exists(name)] == [
        "torch.npu.config.allow_internal_format"
    ]


def test_the_page_lists_every_public_name():
    modules = [
        "torch_npu",
        "torch.npu",
        "torch.npu.amp",
        "torch_npu.optim",
        "torch_npu.profiler",
        "torch_npu.utils",
    ]
    public = {f"{module}.{name}" for module in modules for name in pkgutil.resolve_name(module).__all__}
    # The operators have a page of their own.
    operators = {f"torch_npu.{name[5:].partition('.')[0]}" for name in table.ROWS}
    assert sorted(public - LISTED.keys() - operators) == []


def test_each_name_is_what_the_page_says():
    for name, status in LISTED.items():
        assert exists(name) == (status != "absent"), name
        if status == "unsupported":
            with pytest.raises(RuntimeError, match=r"(?s)not supported by anypu: .*ERR00007"):
                pkgutil.resolve_name(name)()


def test_each_name_that_works_has_a_test():
    """Existing is not working. The operators and the optimizers are tested from lists of their own."""
    words = {word for path in (ROOT / "tests").rglob("*.py") for word in re.findall(r"\w+", path.read_text())}
    words |= set(torch_npu.optim.__all__) | set(torch_npu._operators.names())
    claimed = [name for name, status in LISTED.items() if status in ("works", "hint")]
    assert [name for name in claimed if name.rpartition(".")[2] not in words] == []


def test_old_spellings_point_to_the_new_ones():
    with pytest.raises(RuntimeError, match=r"use torch_npu\.npu_swiglu"):
        torch.npu_swiglu(torch.ones(2, device="npu"))
    with pytest.warns(UserWarning, match="deprecated; use torch_npu.contrib.module"):
        assert torch.nn.DropoutWithByteMask(1)(torch.ones(2, device="npu")).tolist() == [0, 0]
    assert "float epsilon" in torch_npu.npu_rms_norm.__doc__
    assert torch_npu._C._cd.DType.hifloat8 == 290


def test_core_limits_are_stored():
    stream = torch.npu.Stream()
    torch.npu.set_stream_limit(stream, cube_num=7)
    assert torch.npu.get_stream_limit(stream) == {**torch.npu.get_device_limit(0), "cube_core_num": 7}
    torch.npu.reset_stream_limit(stream)
    assert torch.npu.get_stream_limit(stream) == torch.npu.get_device_limit(0)


def test_the_sharded_scaler_takes_the_vendors_arguments():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    assert ShardedGradScaler(8).scale(torch.ones(1, device="npu")).item() == 8


def test_logs_warnings_and_step_times_follow_their_variables(tmp_path):
    code = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(1, 1)).npu()
        for _ in range(3):
            torch.nn.MSELoss()(model(torch.ones(1).npu()), model[0].bias).double()
        torch.npu.get_device_capability()
    """
    variables = {"PERF_DUMP_CONFIG": "Enable: True", "PERF_DUMP_PATH": str(tmp_path), "SECRET": "hunter2"}
    errors = run_on(code, TORCH_NPU_LOGS="env", TORCH_NPU_DISABLED_WARNING="1", **variables).stderr
    assert "ANYPU_DEVICES=1" in errors and "hunter2" not in errors and "Warning" not in errors
    [log] = tmp_path.glob("perf_pt_*_0.log")
    assert re.fullmatch(
        r"\[LOCALUUID.*\n.*PyTorch\n.*127.0.0.1_8888\n(\[STEPTIME\]:\d+,\d+\n){2}", log.read_text()
    )
