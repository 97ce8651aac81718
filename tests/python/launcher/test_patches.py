"""The list of changes to PyTorch is complete, each is still needed, and none can break `import torch`."""

import copy
import importlib
import inspect
import io
import pickle
import sys
import tempfile
import types
import warnings
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch

from anypu._backends import BACKEND_PATCHES
from anypu._integration.compiler_patches import DYNAMO_PATCHES, HOST_INDUCTOR_PATCHES
from anypu._integration.gpu_patches import GPU_PATCHES
from anypu._integration.old_release_patches import OLD_RELEASE_PATCHES
from anypu._integration.patches import PATCHES
from anypu._integration.patching import Patch, apply_patches
from support import ROOT, busy, run_plain, since

pytestmark = pytest.mark.host_only("these choose their own patches")
HOST_LISTS = PATCHES, OLD_RELEASE_PATCHES, DYNAMO_PATCHES, HOST_INDUCTOR_PATCHES, BACKEND_PATCHES
HOST_PATCHES = [patch for patches in HOST_LISTS for patch in patches if patch.is_needed]


def on_npu(*shape):
    return torch.ones(shape, device="npu")


def join_alone(backend):
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)


# Each of these probes is true with its patch, and false or raises without it.


def accept_old_names():
    return torch.ops.npu.npu_swiglu(self=on_npu(2)).is_npu


def yield_to_the_program():
    return torch.library.Library("npu", "FRAGMENT").define("npu_swiglu(Tensor x) -> Tensor")


def copy_formats():
    import torch_npu

    return torch_npu.get_npu_format(copy.deepcopy(torch_npu.npu_format_cast(on_npu(2, 2, 2, 2), 2))) == 2


def watch_old_file_format():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.save(on_npu(2), io.BytesIO(), _use_new_zipfile_serialization=False)
    return any("old file format" in str(warning.message) for warning in caught)


def add_toolkit_version():
    return torch.version.cann


def add_hccl_functions():
    return torch.distributed.is_hccl_available()


def register_rpc_backend():
    return importlib.import_module("torch.distributed.rpc").BackendType.NPU_TENSORPIPE


def finish_profiles():
    with pytest.raises(RuntimeError, match="out of bounds"), torch.profiler.profile():
        on_npu(3)[on_npu(1).long() * 7]
    return not torch.autograd._profiler_enabled()


def copy_between_devices():
    return torch.nn.parallel.comm.scatter(torch.ones(2), [0])[0].is_npu


def start_before_workers():
    from anypu._native import C

    def was_started_by_the_parent(_):
        return C.npu.note_starting_call("a worker")

    return next(iter(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=was_started_by_the_parent)))


def keep_encoders_dense():
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4, 2, batch_first=True), 1)
    with torch.no_grad():
        return (
            encoder.eval()
            .npu()(on_npu(1, 2, 4), src_key_padding_mask=torch.tensor([[False, True]]).npu())
            .is_npu
        )


def add_vendor_aliases():
    return torch.nn.DropoutWithByteMask


def print_without_float64():
    return torch._tensor_str.tensor_totype(on_npu(1)).dtype == torch.float64


def pickle_as_handles():
    return pickle.loads(ForkingPickler.dumps(on_npu(2))).tolist() == [1, 1]


def limit_gather():
    join_alone("hccl")
    with pytest.raises(TypeError, match="group_dst"):
        torch.distributed.gather(on_npu(1), [on_npu(1)], group_dst=0)
    return True


def differentiate_all_gather():
    from torch.distributed.nn.functional import _all_gather_base

    join_alone("hccl")
    x = on_npu(2).requires_grad_()
    return torch.autograd.grad(_all_gather_base(on_npu(2), x).sum(), x)


def name_device_for_dlpack():
    return on_npu(1).__dlpack_device__() == (12, 0)


def replace_sharded_scaler():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    return ShardedGradScaler(8).scale(on_npu(1)).item() == 8


def allow_on_lazy_parameters():
    return torch.nn.LazyLinear(1).npu().weight.is_npu


def explain_missing_toolkit():
    from torch.utils import cpp_extension

    with tempfile.TemporaryDirectory() as folder, pytest.raises(RuntimeError) as caught:
        Path(folder, "kernel.cpp").write_text('#include "acl/acl.h"')
        cpp_extension.load("kernel", [f"{folder}/kernel.cpp"], build_directory=folder)
    return "Huawei's toolkit" in str(caught.value)


def accept_flex_attention():
    from torch.nn.attention.flex_attention import _validate_device

    return _validate_device(*on_npu(3, 1, 1, 1, 16)) is None


def compose_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    with torch.autocast("npu", torch.bfloat16):
        return flex_attention(*on_npu(3, 1, 1, 1, 16)).dtype == torch.bfloat16


def waits_for_queued_work(change):
    with busy():
        queued = torch.npu.current_stream().record_event()
        change()
        return queued.query()


def wait_in_setters():
    return waits_for_queued_work(lambda: torch.set_default_dtype(torch.bfloat16))


def wait_in_properties():
    return waits_for_queued_work(lambda: setattr(torch.backends.mkldnn, "enabled", False))


def swap_bytes_on_the_stream():
    x = torch.zeros(2, dtype=torch.int16, device="npu")
    with busy():
        x.add_(1).untyped_storage().byteswap(torch.int16)
    return x.tolist() == [256] * 2


def complete_groups():
    join_alone("cpu:gloo")
    return torch.distributed.group.WORLD.name() == "gloo"


def repeat_draws():
    from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

    draw = torch.ops.aten.rand_like.default
    state, first = run_and_save_rng_state(draw, on_npu(4))
    return run_with_rng_state(state, draw, on_npu(4)).equal(first)


def add_backend_option():
    return torch.compile(abs, options={"npu_backend": "mlir"})


def trace_stream_blocks():
    def program(x, side):
        with torch.npu.stream(side):
            return x + 1

    return torch.compile(program, backend="eager", fullgraph=True)(on_npu(1), torch.npu.Stream()).is_npu


def trace_stream_classes():
    def program(x):
        torch.npu.Event().record()
        return x + 1

    return torch.compile(program, backend="eager", fullgraph=True)(on_npu(1)).is_npu


def schedule_like_the_cpu():
    from torch._inductor.scheduler import BaseSchedulerNode

    return BaseSchedulerNode.is_cpu(types.SimpleNamespace(get_device=lambda: torch.device("npu")))


def guard_the_device():
    return torch.compile(lambda x: x + 1)(on_npu(4).to("npu:1")).device.index == 1


def name_the_language():
    def program(x):
        places = torch.arange(64, device=x.device)
        return (
            x.tril(),
            x + places,
            torch.nn.functional.pad(x, (1, 1)) * 2,
            torch.nn.functional.one_hot(places, 70),
        )

    return torch.compile(program)(on_npu(64, 64))[0].sum() == 2080


def count_positions_logically():
    x = torch.eye(5, 7).roll(1, 1).mul(torch.arange(7)).npu()
    return torch.compile(lambda x: x.t().argmax())(x) == x.t().argmax()


find_positions_eagerly = count_positions_logically


def store_formats():
    import torch_npu

    torch.save(torch_npu.npu_format_cast(on_npu(2, 2, 2, 2), 2), file := io.BytesIO())
    return torch_npu.get_npu_format(torch.load(io.BytesIO(file.getvalue()))) == 2


def apply_on_each_device():
    return torch.nn.DataParallel(torch.nn.Linear(1, 1).npu())(on_npu(4, 1)).shape == (4, 1)


def key_the_cache():
    from anypu._integration.inductor import cache_key

    return cache_key() in vars(torch._inductor.codecache.FxGraphHashDetails(None, [], {}, [])).values()


def sum_halves_eagerly():
    ones = on_npu(1000).bfloat16()
    return torch.compile(lambda x: x[:1].scatter_add(0, x.long() - 1, x))(ones) == 1000


def trace_triton_kernels():
    from user_kernels.test_triton import doubled

    return torch.compile(doubled, backend="eager", fullgraph=True)(on_npu(2)).sum() == 4


def probe_in_a_child(patch, keep):
    """Runs in a process that has the device off."""
    import os

    import anypu

    if (child := os.fork()) != 0:
        return os.waitpid(child, 0)[1] == 0
    try:
        sys.stderr = sys.stderr if keep else io.StringIO()
        for patches in () if keep else HOST_LISTS:
            patches[:] = [each for each in patches if each is not patch]
        anypu.npu.enable(devices=2)
        # The kernels' cache stays, but a graph that was compiled with other patches must not be found.
        torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
        assert globals()[patch.apply.__name__.lstrip("_")]()
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def outcomes():
    importlib.import_module("torch._inductor.compile_fx")
    return {
        patch.apply.__name__: (probe_in_a_child(patch, keep=True), probe_in_a_child(patch, keep=False))
        for patch in HOST_PATCHES
    }


def run_here(expression):
    code = f"from launcher.test_patches import *; print({expression})"
    return run_plain(code, cwd=ROOT / "tests" / "python", GLOO_SOCKET_IFNAME="lo")


def test_each_patch_mends_something_that_is_broken_without_it():
    result = run_here("[name for name, pair in outcomes().items() if pair != (True, False)]")
    assert result.stdout.splitlines()[-1] == "[]", result.stdout + result.stderr


def source(name):
    return inspect.getsource(importlib.import_module(name))


# What each patch for a GPU works around, as far as that shows without a GPU and Triton.
GPU_REASONS = {
    "torch.cuda": lambda: "_cuda_getDeviceCount" in source("torch.cuda"),
    "torch.autograd": lambda: "torch.autograd._supported_activities()" in source("torch.profiler.profiler"),
    "torch": lambda: "_C._set_float32_matmul_precision(precision)" in source("torch"),
    "torch._native": lambda: (
        torch.__version__ < "2.12" or "def deregister_op_overrides" in source("torch._native.registry")
    ),
    "torch._inductor.utils": lambda: not importlib.import_module("torch._inductor.utils").is_gpu("npu"),
    "torch._inductor.scheduler": lambda: "not has_triton()" in source("torch._inductor.scheduler"),
    "torch.utils._triton": lambda: "driver.active.get_current_target()" in source("torch.utils._triton"),
    "torch._inductor.runtime.triton_helpers": lambda: (
        "set_driver_to_gpu()" in source("torch._inductor.codegen.triton")
    ),
    "torch._inductor.async_compile": lambda: (
        "self.use_process_pool()" in source("torch._inductor.async_compile")
    ),
    "torch._inductor.compile_fx": lambda: "raise TritonMissing" in source("torch._inductor.scheduler"),
}


@since("2.10", "--on cuda")
@pytest.mark.parametrize("patch", GPU_PATCHES, ids=lambda patch: patch.module)
def test_each_gpu_patch_has_its_targets_and_its_reason(patch):
    apply_patches([patch._replace(apply=lambda _: None)])
    assert GPU_REASONS[patch.module]()


def attributes():
    """Everything that can be assigned to in PyTorch's loaded modules and their classes."""
    found = {}
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name.partition(".")[0] == "torch" else ():
            if not inspect.ismodule(value) and not key.startswith("__"):
                found[f"{name}.{key}"] = value
            if isinstance(value, type) and name.startswith(str(value.__module__)) and value.__name__ == key:
                home = "torch._tensor" if value is torch.Tensor else value.__module__
                found |= {f"{home}.{key}.{member}": each for member, each in vars(value).items()}
    return found


def unlisted_changes():
    import fnmatch

    import anypu

    for name in [
        "torch._inductor.compile_fx",
        "torch.distributed.tensor",
        *(each.module for each in HOST_PATCHES),
    ]:
        importlib.import_module(name)
    before, modules = attributes(), set(sys.modules)
    anypu.npu.enable()
    new_modules = tuple(f"{name}." for name in set(sys.modules) - modules)
    changed = [
        name
        for name, value in attributes().items()
        if (name not in before or before[name] is not value) and not name.startswith(new_modules)
    ]
    listed = [
        f"{each.module}.{target.lstrip('+')}" for each in HOST_PATCHES for target in each.targets.split()
    ]
    return sorted(
        name for name in changed if not any(fnmatch.fnmatch(name, each) for each in listed + BY_PYTORCH)
    )


# What PyTorch's own extension points set.
BY_PYTORCH = [
    "torch._C._autograd.DeviceType.*",
    "torch._C._profiler.ProfilerActivity.*",
    "torch._weights_only_unpickler._marked_safe_globals_set",
    *("*.npu", "*.is_npu", "torch.utils.backend_registration._privateuse1_backend_name"),
    *(
        "torch.distributed.distributed_c10d.Backend.?CCL",
        "torch.distributed.rpc.backend_registry.BackendType*",
    ),
]


def test_switching_on_changes_nothing_that_is_not_listed():
    assert run_here("unlisted_changes()").stdout.splitlines()[-1] == "[]"


@pytest.mark.parametrize(
    "patch",
    [
        Patch("torch.nn", "Gone", "It is needed.", lambda _: pytest.fail("it was applied")),
        Patch("torch.nn", "Linear.gone", "It is needed.", lambda _: pytest.fail("it was applied")),
        Patch("torch.nn", "", "It is needed.", lambda _: importlib.import_module("torch.gone")),
    ],
)
def test_a_patch_without_its_target_warns(patch):
    with pytest.warns(RuntimeWarning, match=r"could not adapt torch.nn .*[Gg]one.*It is needed"):
        apply_patches([patch])


def test_the_device_works_in_a_pytorch_that_has_dropped_a_target():
    code = """
        import pytest, torch, anypu
        del torch._tensor_str.tensor_totype
        with pytest.warns(RuntimeWarning, match="tensor_totype"):
            anypu.npu.enable()
        assert torch.ones(2).npu().sum() == 2
    """
    run_plain(code)
