"""torch_npu.utils and torch_npu.jit."""

import io
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import torch_npu
from torch_npu.jit.fusion_pass.fast_gelu import fast_gelu_pass
from torch_npu.multiprocessing import reductions
from torch_npu.utils import collect_env, serialization
from torch_npu.utils.syncbatchnorm import SyncBatchNorm

npu = torch.npu


@pytest.fixture
def counter():
    counter = torch_npu.utils.FlopsCounter()
    counter.start()
    yield counter
    counter.stop()
    assert counter.get_flops() == [0, 0]


def test_the_older_profiler_times_operators_between_events():
    x = torch.ones(200, 200, device="npu")
    start = time.perf_counter()
    with torch.autograd.profiler.profile(use_device="npu") as profile:
        x @ x
    microseconds = (time.perf_counter() - start) * 1e6
    [product] = [event for event in profile.function_events if event.name == "aten::mm"]
    assert 0 < product.cpu_time < microseconds and 0 < product.device_time < microseconds


def test_products_and_convolutions_count_as_on_the_cpu(counter):
    def train(device):
        layers = torch.nn.Conv2d(2, 3, 3), torch.nn.Linear(4, 5)
        result = torch.nn.Sequential(*layers).to(device)(torch.ones(2, 2, 6, 6, device=device))
        (result @ result.mT).sum().backward()

    with FlopCounterMode(display=False) as on_cpu:
        train("cpu")
    assert counter.get_flops() == [0, 0]
    train("npu")
    counter.pause()
    train("npu")
    counter.resume()
    with torch.inference_mode():
        F.linear(torch.ones(2, 3, device="npu"), torch.ones(4, 3, device="npu"))
    assert counter.get_flops() == [on_cpu.get_total_flops() + 48, 2 * on_cpu.get_total_flops() + 48]


@pytest.mark.parametrize("layout", ["BSND", "SBH", "TND", "sdpa"])
def test_attention_counts_as_the_vendor_counts_it(counter, layout):
    batch, heads, queries, keys, width = 2, 4, 3, 5, 16
    arrange = {
        "BSND": lambda x: x,
        "SBH": lambda x: x.transpose(0, 1).flatten(2),
        "TND": lambda x: x.flatten(0, 1),
        "sdpa": lambda x: x.transpose(1, 2),
    }[layout]
    q, k = (
        arrange(torch.ones(batch, n, heads, width, device="npu")).requires_grad_() for n in (queries, keys)
    )
    lengths = {"actual_seq_qlen": [3, 6], "actual_seq_kvlen": [5, 10]} if layout == "TND" else {}
    if layout == "sdpa":
        result = F.scaled_dot_product_attention(q, k, k)
    else:
        result = torch_npu.npu_fusion_attention(q, k, k, heads, layout, **lengths)[0]
    forward = 2 * batch * heads * queries * keys * width
    assert counter.get_flops()[0] == forward
    result.sum().backward()
    assert counter.get_flops()[0] == 3 * forward


def test_cores_are_checked_and_not_bound():
    before = os.sched_getaffinity(0)
    for cores in (None, [0, 0], [[0, 1], [900, 901]]):
        torch_npu.utils.set_thread_affinity(cores)
    assert os.sched_getaffinity(0) == before
    torch_npu.utils.reset_thread_affinity()
    for cores in ([], [1], [2, 1], [-1, 3], [[0, 1], 2], "01"):
        with pytest.raises(ValueError, match="Invalid core range"):
            torch_npu.utils.set_thread_affinity(cores)


def test_the_report_of_the_environment(monkeypatch, tmp_path, capsys):
    # Its tools take seconds.
    monkeypatch.setattr(torch.utils.collect_env, "run", lambda _: (1, "", ""))
    monkeypatch.setattr(torch.utils.collect_env, "get_pip_packages", lambda _: ("pip3", "torch==2"))
    info = collect_env.get_env_info()
    assert isinstance(info, collect_env.SystemEnv) and info.torch_version == torch.__version__
    assert info.cann_version == collect_env.get_cann_version() == torch.version.cann
    assert info.torch_npu_version == collect_env.get_torch_npu_version() == torch_npu.__version__
    assert "GCC version: Could not collect" in collect_env.pretty_str(info)
    collect_env.main()
    assert capsys.readouterr().out == collect_env.get_pretty_env_info() + "\n"
    assert os.path.samefile(f"{collect_env.get_torch_npu_install_path()}/torch_npu", torch_npu.__path__[0])

    (tmp_path / "link").symlink_to(tmp_path)
    collect_env.check_directory_path_readable(tmp_path)
    with pytest.raises(RuntimeError, match="symbolic link"):
        collect_env.check_directory_path_readable(tmp_path / "link")
    with pytest.warns(FutureWarning), pytest.raises(RuntimeError, match="does not exist"):
        collect_env.check_path_owner_consistent(tmp_path / "nothing")


def test_releases_of_the_toolkit_compare_in_order():
    names = ["7.0.0", "8.1.RC1", "8.1.RC2", "8.1.0", "8.10.0"]
    assert sorted(set(names), key=npu.utils._release_order) == names
    assert npu.utils._is_gte_cann_version("8.3.RC1") and not npu.utils._is_gte_cann_version("99.0.0")


def test_a_checkpoint_loads_by_the_vendors_path():
    file = io.BytesIO()
    torch.save(torch.ones(2, device="npu:1"), file)
    assert serialization.load(io.BytesIO(file.getvalue())).device == torch.device("npu:1")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("rewrite", [fast_gelu_pass, lambda traced: torch_npu.jit.optimize(traced)])
def test_only_the_exact_gelu_becomes_the_fast_one(rewrite):
    x = torch.randn(50, device="npu")
    traced = torch.jit.trace(lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")), x, check_trace=False)
    rewrite(traced)
    fast, tanh = traced(x)
    assert torch.equal(fast, torch_npu.fast_gelu(x)) and torch.equal(tanh, F.gelu(x, approximate="tanh"))


def test_choices_of_libraries_are_stored():
    with pytest.warns(UserWarning, match="no effect"):
        assert npu.preferred_linalg_library("magma") == torch._C._LinalgBackend.Default
    cache = npu.backends.fft_plan_cache
    cache.max_size = 20
    cache.clear()
    assert (cache.max_size, cache.size) == (20, 0)
    with pytest.raises(RuntimeError, match="1 to 99"):
        cache.max_size = 100
    before = npu.aclnn.set_flags(False)
    assert not npu.aclnn.allow_hf32 and not npu.conv.allow_hf32
    npu.aclnn.set_flags(*before)
    with pytest.warns(UserWarning, match="no version"):
        assert npu.aclnn.backends.version() is None
    with pytest.warns(UserWarning, match="no overflow flag"):
        npu.amp.GradScaler.clear_npu_overflow_flag()
    assert not npu.amp.common.amp_definitely_not_available()


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_the_vendors_keywords():
    side = npu.Stream()
    with npu.StreamContext(stream_ctx=side):
        assert npu.current_stream() == side
    event = npu.Event(interprocess=True)
    assert npu.Event.from_ipc_handle(0, handle=event.ipc_handle()).query()
    weight = torch.ones(2, device="npu")
    assert torch_npu.optim.NpuFusedOptimizerBase([weight], default={"lr": 3}).param_groups[0]["lr"] == 3
    assert npu.FloatStorage(wrap_storage=weight.untyped_storage()).data_ptr() == weight.data_ptr()


def test_the_remaining_small_names(tmp_path):
    npu.manual_seed_all(5)
    assert {each.initial_seed() for each in npu.default_generators} == {5}
    x = torch.ones(2, device="npu")
    assert npu.utils.npu_check_overflow(x / 0) and not npu.utils.npu_check_overflow(x)
    assert npu.mem_efficient_sdp_enabled() == torch.backends.cuda.mem_efficient_sdp_enabled()
    npu.matmul.cube_math_type = npu.CubeMathType.KEEP_DTYPE
    assert npu.matmul.cube_math_type == 0

    graph, pool = npu.NPUGraph(), npu.graph_pool_handle()
    with npu.graph(graph, pool):
        x.neg_()
    graph.debug_dump(tmp_path / "graph")
    assert graph.pool() == pool and (tmp_path / "graph").read_text().startswith("aten::neg")

    event = npu.Event(interprocess=True)
    event.record()
    assert reductions.rebuild_npu_event(event.device, event.ipc_handle()).device == event.device
    ones, twos = (torch_npu.HiFloat8Tensor.to_hifloat8(each) for each in (x.abs().half(), x.abs() * 2))
    mixed = torch_npu.HiFloat8Tensor.make_like(ones, data=twos._data)
    assert mixed.dtype == torch.half and mixed.float().tolist() == [2, 2]


def test_the_vendors_batch_norm_function_on_one_rank():
    x = torch.randn(4, 3, 5, requires_grad=True)
    moved = x.detach().npu().requires_grad_()
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert torch_npu.distributed.is_available()
        assert torch_npu.distributed.reinit_process_group(dist.group.WORLD) is dist.group.WORLD
        running = torch.zeros(3, device="npu"), torch.ones(3, device="npu")
        result = SyncBatchNorm.apply(moved, None, None, *running, 1e-5, 0.1, dist.group.WORLD, 1)
        result.pow(3).sum().backward()
    finally:
        dist.destroy_process_group()
    expected = F.batch_norm(x, None, None, training=True)
    expected.pow(3).sum().backward()
    torch.testing.assert_close([result.cpu(), moved.grad.cpu()], [expected, x.grad], rtol=1e-4, atol=1e-4)


def test_arguments_that_a_card_takes_for_a_device(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", "8.0")
    assert npu.get_device_capability(npu.get_device_name()) == (8, 0)
    with npu.device(1):
        assert npu.Stream(-0.5).device_index == 1
    npu.init()
    with pytest.raises(AssertionError, match="Invalid peer device id"):
        npu.can_device_access_peer(0, -1)
    with pytest.raises(AssertionError, match="Invalid device argument"):
        npu.memory_allocated(9)


def test_a_random_state_is_restored_under_a_fake_tensor_mode():
    state, drawn = torch.npu.get_rng_state(), torch.rand(3, device="npu")
    with torch._subclasses.FakeTensorMode():
        torch.npu.set_rng_state(state)
    assert torch.equal(torch.rand(3, device="npu"), drawn)
