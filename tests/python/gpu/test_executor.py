"""What only the GPU executor does. The other suites check what both do."""

import itertools
import multiprocessing.reduction

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import torch_npu
from support import ON_REAL_GPU, blocked_stream, counted, run_on

pytestmark = pytest.mark.gpu_only


def test_the_program_sees_no_cuda():
    assert not torch.cuda.is_available() and torch.cuda.device_count() == 0
    assert torch.accelerator.current_accelerator().type == "npu"
    with pytest.raises(RuntimeError, match=r"has no CUDA|not compiled with CUDA"):
        torch.ones(1, device="cuda")


def test_pinned_memory_is_still_the_devices():
    pinned = torch.empty(9000, pin_memory=True)
    source = torch.arange(9000.0, device="npu")
    with blocked_stream():
        pinned.copy_(source, non_blocking=True)
    torch.npu.synchronize()
    assert pinned.is_pinned() and pinned[-1] == 8999


def loses_bits():
    """Whether a product and a convolution do."""
    x = torch.full((256, 256), 1 + 2**-13, device="npu")
    images, filters = x.view(1, 64, 32, 32), x[:16].view(64, 64, 1, 1)
    return [(x @ x)[0, 0].item() < 256.05, F.conv2d(images, filters).max().item() < 64.0125]


@pytest.fixture
def _switches_restored():
    yield
    torch.npu.matmul.allow_hf32 = torch.npu.conv.allow_hf32 = False
    torch.set_float32_matmul_precision("highest")


@pytest.mark.usefixtures("_switches_restored")
def test_hf32_alone_sets_tf32():
    assert loses_bits() == [False, False]
    for owner, name, value in [
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cudnn, "allow_tf32", True),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends.cudnn.conv, "fp32_precision", "tf32"),
    ]:
        setattr(owner, name, value)
        assert getattr(owner, name) == value and loses_bits() == [False, False]
    torch.set_float32_matmul_precision("medium")
    assert torch.get_float32_matmul_precision() == "medium" and loses_bits() == [False, False]

    torch.npu.matmul.allow_hf32 = True
    torch.set_float32_matmul_precision("highest")
    assert loses_bits() == [True, False]
    torch.npu.conv.allow_hf32 = True
    # cuDNN is free to choose a kernel that keeps the bits.
    assert ON_REAL_GPU or loses_bits() == [True, True]


def test_a_blocking_upload_is_complete_for_every_stream():
    side, values = torch.npu.Stream(), torch.arange(9000.0)
    for upload in [
        lambda: values.to("npu"),
        lambda: torch.tensor(values.tolist(), device="npu"),
        lambda: torch.empty(9000, device="npu").copy_(values.double()),
        lambda: values.pin_memory().npu(),
    ]:
        x = upload()
        with torch.npu.stream(side):
            assert torch.equal(x.cpu(), values)


def test_operators_that_only_cuda_has_are_refused():
    # In a process of its own, since a compiler's trace lets the attention kernels through from then on.
    code = """
        import pytest, torch
        aten, heads = torch.ops.aten, torch.ones(1, 2, 8, 16, device="npu", dtype=torch.bfloat16)
        for _ in range(2):
            for call in [
                lambda: aten._scaled_dot_product_flash_attention(heads, heads, heads),
                lambda: aten._scaled_dot_product_efficient_attention(heads, heads, heads, None, False),
                lambda: aten._scaled_dot_product_cudnn_attention(heads, heads, heads, None, False),
                lambda: aten._fused_dropout(heads, 0.5),
            ]:
                with pytest.raises(NotImplementedError, match="ERR01007"):
                    call()
            for inputs in [heads, heads.float()]:
                torch.nn.functional.scaled_dot_product_attention(inputs, inputs, inputs)
    """
    run_on(code)


def test_what_cuda_lacks_for_integers_runs_on_the_host():
    x = torch.randint(-9, 9, (2, 2, 6, 6))
    for call in [
        lambda x: x @ x,
        lambda x: x[0, 0] @ x[1, 1],
        lambda x: x[0, 0] @ x[0, 0, 0],
        lambda x: x[0, 0].clone().addmm_(x[0, 1], x[1, 0], beta=2),
        lambda x: torch.einsum("abij,abjk->ik", x, x),
        lambda x: F.conv2d(x, x[..., :2, :2]),
        lambda x: F.avg_pool2d(x, 2) + F.max_pool2d(x, 2),
    ]:
        for _ in range(3):
            assert torch.equal(call(x.npu()).cpu(), call(x))


def test_attention_takes_a_view_that_starts_at_an_odd_address():
    heads = torch.randn(2 * 8 * 16 + 1)
    on_host, on_device = (each[1:].view(1, 2, 8, 16) for each in (heads, heads.npu()))
    expected = F.scaled_dot_product_attention(on_host, on_host, on_host)
    assert_close(F.scaled_dot_product_attention(on_device, on_device, on_device).cpu(), expected)


def test_values_cross_between_all_devices():
    for source, target in itertools.permutations(range(4), 2):
        x = torch.full((9000,), float(source), device=f"npu:{source}")
        assert ((x + 1).to(f"npu:{target}") * 2).unique().tolist() == [2 * source + 2]


def test_hot_kernels_write_straight_into_the_devices_memory():
    x, table = torch.randn(64, 96, device="npu"), torch.randn(9, 96, device="npu")
    rows = torch.randint(9, (64,), device="npu")

    def work():
        return F.layer_norm(F.gelu(x @ table.T @ table) + table[rows], (96,)).softmax(1).sum(0)

    expected = work()
    with counted() as change:
        assert_close(work(), expected)
    assert change["copied_outputs"] == 0


def test_an_operator_without_a_gpu_kernel_goes_through_the_host():
    x = torch.randn(500)
    assert_close([part.cpu() for part in torch.histogram(x.npu(), 7)], list(torch.histogram(x, 7)))

    @torch.library.custom_op("gpu_test::halve_", mutates_args=["x"], device_types="cpu")
    def halve(x: torch.Tensor) -> torch.Tensor:
        x.numpy()[:] /= 2
        return x + 1

    on_device = x.npu()
    assert_close([halve(on_device).cpu(), on_device.cpu()], [x / 2 + 1, x / 2])


KERNELS = {
    "flash": (SDPBackend.FLASH_ATTENTION, torch.bfloat16, 64, "Overrideable"),
    "padded flash": (SDPBackend.FLASH_ATTENTION, torch.bfloat16, 20, "Overrideable"),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.float32, 64, "Efficient"),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, torch.bfloat16, 64, "Cudnn"),
}


@pytest.mark.parametrize("name", KERNELS)
def test_attention_reaches_each_fused_kernel_without_waiting(name):
    backend, dtype, width, node = KERNELS[name]
    inputs = torch.randn(3, 2, 4, 64, width).to(dtype)

    def attend(tensors):
        output = F.scaled_dot_product_attention(*tensors, is_causal=True)
        return output, *torch.autograd.grad(output.sin().sum(), tensors)

    expected = attend([tensor.double().requires_grad_() for tensor in inputs])
    on_device = [tensor.npu().requires_grad_() for tensor in inputs]
    state = torch.npu.get_rng_state()
    with blocked_stream(), sdpa_kernel(backend):
        actual = attend(on_device)
    assert node in actual[0].grad_fn.name() and torch.equal(torch.npu.get_rng_state(), state)
    tolerance = 1e-4 if dtype == torch.float32 else 0.05
    assert_close([tensor.cpu().double() for tensor in actual], list(expected), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", KERNELS)
def test_attention_drops_the_same_entries_in_both_directions(name):
    backend, dtype, width, _ = KERNELS[name]
    query = torch.zeros(1, 1, width, width, dtype=dtype, device="npu")
    value = torch.eye(width, dtype=dtype, device="npu")[None, None].requires_grad_()

    def weights():
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)

    torch.manual_seed(3)
    first, second = weights(), weights()
    (backward,) = torch.autograd.grad(first, value, value.detach())
    assert torch.equal(first != 0, backward.mT != 0) and 0.3 < (first != 0).float().mean() < 0.7
    torch.manual_seed(3)
    assert torch.equal(weights(), first) and not torch.equal(first, second)


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_the_vendors_attention_reaches_flash_attention(layout):
    query, key = torch.randn(2, 24, 4, 64).bfloat16(), torch.randn(2, 24, 2, 64).bfloat16()
    plain = [tensor.double().requires_grad_() for tensor in (query, key)]
    heads = [plain[0].transpose(1, 2), *[plain[1].transpose(1, 2)] * 2]
    expected = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2)

    leaves = [tensor.npu().requires_grad_() for tensor in (query, key)]
    q, k = (tensor.flatten(0, 1) if layout == "TND" else tensor for tensor in leaves)
    ends = {"actual_seq_qlen": [24, 48], "actual_seq_kvlen": [24, 48]} if layout == "TND" else {}
    mask = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)
    output, _, total, *_ = torch_npu.npu_fusion_attention(
        q, k, k, 4, layout, atten_mask=mask, sparse_mode=3, scale=1 / 8, **ends
    )
    assert total.unique().tolist() == [1]
    actual = [output.view(query.shape), *torch.autograd.grad(output.sin().sum(), leaves)]
    wanted = [expected, *torch.autograd.grad(expected.sin().sum(), plain)]
    assert_close([tensor.cpu().double() for tensor in actual], wanted, atol=0.08, rtol=0.05)


def test_sharing_memory_says_why_it_cannot():
    with pytest.raises(RuntimeError, match=r"(?s)cannot be shared between processes.*ERR00007"):
        multiprocessing.reduction.ForkingPickler.dumps(torch.ones(3, device="npu"))
