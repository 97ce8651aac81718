import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_npu
from anypu._native import C
from support import blocked_stream, since


def block(x, weight):
    hidden = torch_npu.npu_rms_norm(F.silu(x @ weight) * x + 1, weight[0])[0]
    return hidden.softmax(-1).square().sum(-1)


def with_gradients(function, rows):
    torch.manual_seed(rows)
    inputs = [torch.randn(size, 32, device="npu", requires_grad=True) for size in (rows, 32)]
    result = function(*inputs)
    return result, torch.autograd.grad(result.sum(), inputs)


@pytest.mark.host_only("gpu/test_compile.py has the same for Triton")
def test_inductor_fuses_forward_and_backward_and_queues_its_kernels():
    compiled = torch.compile(block, dynamic=True, fullgraph=True)
    assert_close(with_gradients(compiled, 5), with_gradients(block, 5))
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        torch.profiler.profile() as profile,
        blocked_stream(),
    ):
        late = with_gradients(compiled, 77)
    assert_close(late, with_gradients(block, 77))
    if torch.__version__ < "2.12":
        pytest.skip("the values are right, and the kernels' names need the timeline of PyTorch 2.12")
    kernels = [event.name for event in profile.events() if event.device_type.name == "NPU"]
    assert sum(name.startswith("cpp_fused") for name in kernels) >= 3
    assert not [name for name in kernels if "softmax" in name and name.startswith("aten::")]


def test_inductor_agrees_on_convolution_norms_and_attention():
    encoder = torch.nn.TransformerEncoderLayer(36, 2, 8, 0.0, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten(2), encoder
    ).npu()
    x = torch.randn(2, 3, 8, 8, device="npu", requires_grad=True)
    results = [(y, torch.autograd.grad(y.sin().sum(), x)) for y in (torch.compile(model)(x), model(x))]
    assert_close(*results)


@pytest.mark.parametrize("backend", ["npu", "npugraphs"])
def test_the_vendors_back_ends_run(backend):
    torch.compiler.reset()
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    assert_close(
        [with_gradients(compiled, rows) for rows in (5, 5, 6, 7)],
        [with_gradients(block, rows) for rows in (5, 5, 6, 7)],
    )


@since("2.12", "tracing a subclass of autocast")
def test_dynamo_traces_streams_events_and_autocast():
    def program(x, side):
        if not torch.npu.is_available():
            return None
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side), torch.npu.amp.autocast(dtype=torch.bfloat16):
            y = x @ x + torch.npu.current_device()
        done = torch.npu.Event()
        done.record(side)
        done.wait()
        return y

    x, side = torch.randn(8, 8, device="npu"), torch.npu.Stream()
    assert_close(torch.compile(program, backend="eager", fullgraph=True)(x, side), program(x, side))


@pytest.mark.host_only("gpu/test_compile.py has the same for Triton")
def test_inductor_compiles_kernels_that_use_positions():
    def program(x):
        places = torch.arange(x.size(1), device=x.device)
        return x + places, x.tril(), F.pad(x, (1, 1)) * 2, F.one_hot(places, 70), x.t().argmax()

    x = torch.randn(64, 64)
    assert_close(torch.compile(program)(x.npu()), program(x), check_device=False)


@pytest.mark.host_only("gpu/test_compile.py has the same for Triton")
def test_compiled_dropout_follows_the_devices_seed():
    drop, x = torch.compile(lambda x: F.dropout(x, 0.25)), torch.ones(40000, device="npu")
    torch.npu.manual_seed(1)
    first, second = drop(x), drop(x)
    assert 0.23 < (first == 0).float().mean() < 0.27 and not torch.equal(first, second)
    torch.npu.manual_seed(1)
    assert torch.equal(drop(x), first)


@pytest.mark.host_only("gpu/test_compile.py has the same for Triton")
@pytest.mark.parametrize(
    "options",
    [{"backend": "aot_eager"}, {}, {"options": {"fallback_random": True, "npu_backend": "dvm"}}],
    ids=["aot_eager", "inductor", "its own draws"],
)
def test_a_compiled_checkpoint_drops_the_same_elements_again(options):
    def block(x):
        return torch.nn.functional.dropout(x.exp(), 0.5).sin()

    def program(x):
        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)

    torch.compiler.reset()
    compiled = torch.compile(program, fullgraph=True, **options)
    inputs = [torch.zeros(256, device="npu:1", requires_grad=True) for _ in range(2)]
    results = [compiled(x) for x in inputs]
    before = torch.npu.get_rng_state(1)
    sum(results).sum().backward()
    assert torch.npu.get_rng_state(1).equal(before) and not results[0].equal(results[1])
    for x, result in zip(inputs, results, strict=True):
        torch.testing.assert_close(x.grad, (result != 0) * 2 * math.cos(2))


@since("2.13", "events in code that Inductor generates")
def test_inductor_queues_a_kernel_before_the_event_that_follows_it():
    def program(x, y):
        x = x * y
        torch.npu.Event().record()
        return x + y

    x, y = torch.randn(2, 8, device="npu")
    torch.testing.assert_close(torch.compile(program, fullgraph=True)(x, y), x * y + y)


def test_an_empty_tensor_keeps_its_shape_when_it_changes_its_device():
    def program():
        made = (
            torch.empty(2, 3).npu(),
            torch.empty_permuted((2, 3), (1, 0)).npu(),
            torch.empty(2, 3, device="npu").cpu(),
        )
        return [each.uniform_(1, 2) for each in made]

    for result in torch.compile(program, fullgraph=True)():
        assert result.shape == (2, 3) and result.ge(1).all()


@pytest.mark.parametrize(("source", "target"), [("cpu", "npu"), ("npu", "cpu")])
def test_an_empty_tensor_can_be_copied_to_another_device(source, target):
    def program(x, y):
        return x.copy_(torch.empty(2, 3, device=source)), y + 1

    x, y = torch.ones(2, 3, device=target), torch.ones(2, device="npu")
    copied, added = torch.compile(program, fullgraph=True)(x, y)
    assert copied.shape == (2, 3) and added.tolist() == [2, 2]


def test_inductor_with_one_compile_thread():
    uncached = float(random.SystemRandom().randrange(2, 2**24))
    with torch._inductor.config.patch(compile_threads=1):
        assert torch.compile(lambda x: x * uncached + 1)(torch.zeros(64, device="npu"))[0].item() == 1


@pytest.mark.host_only("gpu/test_compile.py has the same for Triton")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="Inductor follows streams from PyTorch 2.13")
def test_inductor_keeps_a_side_streams_work_on_that_stream():
    def program(x, y, side):
        with torch.npu.stream(side):
            early = y * 3 + 1
        return x * 2, early

    compiled, side = torch.compile(program, fullgraph=True), torch.npu.Stream()
    x, y = torch.ones(2, 9000, device="npu")
    torch.npu.synchronize()
    compiled(x, y, side)
    y.fill_(2)
    torch.npu.synchronize()
    with blocked_stream():
        late, early = compiled(x, y, side)
        with torch.npu.stream(side):
            assert early[0].item() == 7
    assert late[0].item() == 2


def test_a_kernel_that_cannot_be_queued_is_refused():
    from anypu._integration.inductor import queued_definition

    assert "kernel_maker('k'" in queued_definition("k", "async_compile.cpp_pybinding(['float*'], '')")
    with pytest.raises(NotImplementedError, match="cannot queue"):
        queued_definition("k", "async_compile.renamed('''async_compile.triton(''')")


def test_a_kernel_refuses_tensors_of_two_devices():
    kernel = C.npu.CompiledKernel.for_host("kernel", 0, [False, True])
    with pytest.raises(RuntimeError, match="one device, but got npu:0 and npu:1"):
        kernel(torch.ones(1, device="npu:0"), torch.ones(1, device="npu:1"))
