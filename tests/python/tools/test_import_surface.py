"""docs/names.md is true, and the vendor's small conveniences behave."""

import importlib.util
import pkgutil
import re
import sys

import pytest
import torch

import torch_npu
from support import ANYPU, ROOT, run, run_on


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


def test_the_page_of_names_is_true():
    """In another process, since importing torch_npu.testing changes PyTorch's device tests."""
    run(ANYPU, "run", sys.executable, ROOT / "scripts" / "write_names_page.py", "--check")


def test_other_paths_lead_to_the_same_objects():
    from torch.npu.npu_config import set_option
    from torch_npu.npu.mstx import annotate, mstx
    from torch_npu.op_plugin.meta import _meta_registrations  # noqa: F401
    from torch_npu.optim.npu_fused_sgd import NpuFusedSGD

    from torch_npu.utils import custom_ops  # noqa: F401

    assert NpuFusedSGD is torch_npu.optim.NpuFusedSGD and set_option is torch.npu.set_option
    assert mstx is torch.npu.mstx and annotate is mstx.annotate
    assert torch_npu.npu.utils.current_stream is torch.npu.current_stream
    assert torch_npu.asd.checksum._matmul_checksum is torch_npu.matmul_checksum
    assert importlib.util.find_spec("torch_npu.profiler.experimental_config") is not None
    assert torch.qint8 in torch_npu.unsupported_dtype and torch.int8 not in torch_npu.unsupported_dtype


def test_torchair_is_also_where_the_vendors_wheel_has_it():
    from torch_npu.dynamo.torchair.configs.compiler_config import CompilerConfig

    import torchair

    assert torch_npu.dynamo.torchair is torchair and CompilerConfig is torchair.CompilerConfig


def test_dir_lists_the_operators():
    listed = dir(torch_npu)
    assert {"npu_rms_norm", "_npu_paged_attention", "contrib", "hifloat8", "npu"} <= set(listed)
    assert [name for name in listed if not hasattr(torch_npu, name)] == []
    public = torch_npu.utils.exposed_api.public_npu_functions
    assert "npu_rms_norm" in public and "npu_rms_norm_backward" not in public and set(public) <= set(listed)


def test_torchscript_knows_every_operator():
    names = set(torch_npu._operators.names()) - set(vars(torch_npu))
    assert [
        name for name in names if not torch.jit._builtins._find_builtin(getattr(torch_npu, name).op)
    ] == []

    def layer(x):
        return torch_npu.npu_fusion_attention(x, x, torch_npu.npu_fast_gelu(x), 1, "BSH")[0]

    x = torch.randn(1, 4, 16, device="npu")
    assert torch.equal(torch.jit.script(layer)(x), layer(x))


def test_switching_on_leaves_the_larger_packages_unloaded():
    code = "import sys, torch; print(*sys.modules)"
    assert not re.search(
        r"torch_npu\.(contrib|dynamo|testing|jit|npu\.npugraph_ex)|flop_counter|cpp_extension",
        run_on(code).stdout,
    )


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
