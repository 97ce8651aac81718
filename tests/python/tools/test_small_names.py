"""The vendor's small functions do what docs/torch-npu.md says."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from support import run_on

npu = torch.npu


def test_facts_of_the_device():
    assert npu.can_device_access_peer(0, 1) and not npu.can_device_access_peer(1, "npu:1")
    assert npu.is_bf16_supported() and (torch.ones(2, device="npu").bfloat16() * 2).sum() == 4
    assert npu.get_allocator_backend() == "native"
    assert torch_npu.utils.get_cann_version("RUNTIME") == torch.version.cann
    with pytest.warns(UserWarning, match="no BLAS handle"):
        assert npu.current_blas_handle() is None
    with pytest.warns(UserWarning, match="no overflow flag"):
        npu.clear_npu_overflow_flag()


def test_blocks_select_a_device_and_a_stream():
    x, side = torch.ones(1, device="npu:2"), npu.Stream(1)
    with npu.device_of(x), npu.device_of(x.cpu()):
        assert npu.current_device() == 2
        with npu.StreamContext(side):
            assert npu.current_stream() == side and npu.current_device() == 1
    assert npu.current_device() == 0 and npu.current_stream(1) == npu.default_stream(1)


def test_every_generator_is_seeded_and_restored():
    def draw():
        return [torch.rand(3, device=f"npu:{index}").tolist() for index in range(4)]

    assert npu.initial_seed() == 0
    npu.seed_all()
    assert {each.initial_seed() for each in npu.default_generators} == {npu.initial_seed()} != {0}
    states = npu.get_rng_state_all()
    first = draw()
    npu.set_rng_state_all(states)
    assert draw() == first != draw()


@pytest.mark.parametrize("reset", [npu.reset_max_memory_allocated, npu.reset_max_memory_cached])
def test_the_older_names_for_memory(reset):
    npu.empty_cache()
    reset()
    before = npu.memory_cached()
    torch.empty(2**26, dtype=torch.uint8, device="npu")
    assert sum(each["total_size"] for each in npu.memory_snapshot() if each["device"] == 0) == before + 2**26
    npu.empty_cache()
    assert npu.memory_stats_as_nested_dict()["reserved_bytes"]["all"]["current"] == before
    assert npu.max_memory_cached() == before + 2**26
    reset()
    assert npu.max_memory_cached() == before and npu.get_per_process_memory_fraction() == 1


def test_the_statistics_of_pinned_memory_are_reset():
    npu.init()
    torch.empty(2**22, pin_memory=True)
    npu.host_empty_cache()
    before = npu.host_memory_stats_as_nested_dict()["allocated_bytes"]
    assert before["peak"] > before["current"] and before["allocated"] > 0
    npu.reset_peak_host_memory_stats()
    npu.reset_accumulated_host_memory_stats()
    after = npu.host_memory_stats_as_nested_dict()["allocated_bytes"]
    assert (after["peak"], after["allocated"]) == (before["current"], 0)


def test_autocast_by_switches():
    x, outer = torch.ones(2, 2, device="npu"), npu.get_autocast_dtype()
    assert torch.bfloat16 in npu.get_amp_supported_dtype()
    try:
        npu.set_autocast_dtype(torch.bfloat16)
        npu.set_autocast_enabled(True)
        assert npu.is_autocast_enabled() and (x @ x).dtype == npu.get_autocast_dtype() == torch.bfloat16
    finally:
        npu.set_autocast_enabled(False)
        npu.set_autocast_dtype(outer)
    assert (x @ x).dtype == torch.float32


@pytest.mark.filterwarnings("ignore:torch.npu.amp.custom_")
def test_a_custom_function_keeps_its_dtype_under_autocast():
    class Square(torch.autograd.Function):
        @staticmethod
        @npu.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @npu.amp.custom_bwd
        def backward(ctx, gradient):
            assert (gradient @ gradient).dtype == torch.float32
            return gradient

    with npu.amp.autocast():
        result = Square.apply(torch.ones(2, 2, dtype=torch.half, device="npu", requires_grad=True))
        result.sum().backward()
    assert result.dtype == torch.float32


def test_determinism_follows_its_switches_forward_and_backward():
    is_on, seen = torch.are_deterministic_algorithms_enabled, []
    with pytest.warns(UserWarning, match="also changes"):
        for level in (2, 0):
            npu.set_deterministic_level(level)
            seen.append(is_on())
    inner = npu.enable_deterministic_with_backward(torch.ones(1, device="npu", requires_grad=True)) * 2
    inner.register_hook(lambda _: seen.append(is_on()))
    outer = npu.disable_deterministic_with_backward(inner)
    seen.append(is_on())
    outer.sum().backward()
    assert [*seen, is_on()] == [True, False, False, True, False] and npu.get_sync_debug_mode() == 0


@pytest.mark.filterwarnings("ignore")
def test_the_attention_switches_choose_the_kernel():
    query = torch.ones(1, 1, 8, 8, device="npu", requires_grad=True)
    switches = npu.enable_flash_sdp, npu.enable_mem_efficient_sdp, npu.enable_math_sdp
    with npu.sdp_kernel(enable_flash=False, enable_mem_efficient=False, enable_cudnn=False):
        assert "Attention" not in F.scaled_dot_product_attention(query, query, query).grad_fn.name()
        for switch in switches:
            switch(False)
        assert not npu.math_sdp_enabled() and not npu.flash_sdp_enabled()
    assert "Attention" in F.scaled_dot_product_attention(query, query, query).grad_fn.name()


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize(
    ("tensor", "storage", "dtype"),
    [
        (npu.BoolTensor, npu.BoolStorage, torch.bool),
        (npu.ByteTensor, npu.ByteStorage, torch.uint8),
        (npu.CharTensor, npu.CharStorage, torch.int8),
        (npu.ShortTensor, npu.ShortStorage, torch.int16),
        (npu.IntTensor, npu.IntStorage, torch.int32),
        (npu.LongTensor, npu.LongStorage, torch.int64),
        (npu.HalfTensor, npu.HalfStorage, torch.float16),
        (npu.BFloat16Tensor, npu.BFloat16Storage, torch.bfloat16),
        (npu.FloatTensor, npu.FloatStorage, torch.float32),
        (npu.DoubleTensor, npu.DoubleStorage, torch.float64),
    ],
)
def test_each_legacy_type_has_its_dtype(tensor, storage, dtype):
    for made in (tensor([1, 0]), storage(2)):
        assert (made.dtype, made.device.type, len(made)) == (dtype, "npu", 2)


def test_formats_are_given_at_creation_and_in_place():
    x = torch_npu.empty_with_format((2, 2, 2, 2), acl_format=torch_npu.Format.NHWC, dtype=torch.half)
    assert (torch_npu.get_npu_format(x), x.dtype) == (torch_npu.Format.NHWC, torch.half)
    assert torch_npu.npu_format_cast_(x, torch_npu.Format.ND) is x
    assert torch_npu.get_npu_format(x) == torch_npu.Format.ND


@pytest.mark.parametrize("cast", [torch_npu.npu_format_cast, torch_npu.npu_format_cast_])
@pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, torch.compile])
def test_a_traced_cast_keeps_its_format(trace, cast):
    def relabel(x):
        return cast(x + 1, 2)

    x = torch.ones(2, 2, 2, 2, device="npu")
    assert torch_npu.get_npu_format(x + 1) != torch_npu.Format.ND
    result = trace(relabel)(x)
    assert result.eq(2).all() and torch_npu.get_npu_format(result) == torch_npu.Format.ND


def test_the_profiler_takes_every_choice_that_it_offers():
    profiler = torch_npu.profiler
    assert [profiler.schedule(wait=1, active=1)(step) for step in (0, 1)] == [
        profiler.ProfilerAction.NONE,
        profiler.ProfilerAction.RECORD_AND_SAVE,
    ]
    assert profiler.supported_activities() == {profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU}
    assert profiler.AiCMetrics.L2Cache in profiler.supported_ai_core_metrics()
    assert profiler.ProfilerLevel.Level2 in profiler.supported_profiler_level()
    with pytest.warns(UserWarning, match="exports text instead"):
        config = profiler._ExperimentalConfig(
            export_type=sorted(profiler.supported_export_type()), host_sys=[profiler.HostSystem.CPU]
        )
    assert config.export_type == [profiler.ExportType.Db, profiler.ExportType.Text]


def test_hints_are_stored_and_change_no_result():
    code = """
        import pytest, torch, torch_npu
        npu, x = torch.npu, torch.randn(40, 40, device="npu")
        expected = x @ x
        assert npu.get_soc_version() == 223 and npu.is_jit_compile_false()
        assert not npu.are_compatible_impl_enabled()
        npu.set_compile_mode(jit_compile=True)
        npu.use_compatible_impl(True)
        npu.set_device_limit(0, cube_num=3)
        assert not npu.is_jit_compile_false() and npu.are_compatible_impl_enabled()
        assert npu.get_device_limit(0)["cube_core_num"] == 3
        npu.set_device_limit(0, vector_num=4)
        assert npu.get_device_limit(0) == {"cube_core_num": 3, "vector_core_num": 4}
        npu.set_op_timeout_ms(1)
        npu.empty_virt_addr_cache()
        torch_npu.utils.set_asd_loss_scale(8.0)
        torch_npu.utils.register_asd_hook(x, x)
        npu.super_kernel_scope_begin("block")
        assert torch.equal(x @ x, expected)
        npu.super_kernel_scope_end("block")
    """
    run_on(code)


def test_what_a_serving_engine_reads_at_its_start():
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    assert options.op_timeout.total_seconds() == 10
    options.op_timeout *= 3
    assert options.op_timeout.total_seconds() == 30

    assert torch_npu._C._npu_getOption("ACL_OP_DEBUG_OPTION") is None
    torch_npu._C._npu_setOption({"ACL_DEBUG_DIR": "dumps"})
    assert torch_npu._C._npu_getOption("ACL_DEBUG_DIR") == b"dumps"

    torch_npu.profiler.dynamic_profile.step()
    assert torch_npu._C._npu_getCurrentRawStream(0) == npu.current_stream().npu_stream
