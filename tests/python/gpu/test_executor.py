"""What only the GPU executor does. The other suites check what both do."""

import itertools
import multiprocessing.reduction

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import torch_npu
from support import blocked_stream, counted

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


def test_hf32_sets_tf32():
    flags = [(torch.npu.matmul, torch.backends.cuda.matmul), (torch.npu.conv, torch.backends.cudnn)]
    assert [theirs.allow_tf32 for _, theirs in flags] == [False, True]
    for ours, theirs in flags * 2:
        ours.allow_hf32 = wanted = not ours.allow_hf32
        assert theirs.allow_tf32 == wanted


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
