"""The framework's features, on the operators of tests/support/vendor_probes. test_framework.py runs these."""

import ctypes

import pytest
import torch

import torch_npu
from anypu._integration import vendor_ops
from fused import crossing
from fused.checking import check, leaf
from fused.samples import samples_of
from support import ROOT, blocked_stream

ctypes.CDLL(ROOT / "build/dev/tests/support/vendor_probes/libvendor_probes.so").register_probes()
vendor_ops.allow_host_tensors_in_traces()
probe = torch.ops.probe
SAMPLES = samples_of(
    each for each in vendor_ops.offered() if each.name.startswith("probe::") and "950" not in each.name
)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
@pytest.mark.parametrize("way", [crossing.captured, crossing.compiled])
def test_samples(sample, way):
    torch.testing.assert_close(way(sample), crossing.eager(sample))


def test_a_host_tensor_is_copied_at_the_call():
    x, offsets = torch.ones(2, device="npu"), torch.tensor([10, 20, 30])
    with blocked_stream():
        result = probe.shifted(x, 3, offsets)
        offsets.zero_()
    assert result[:, 0].tolist() == [11, 21, 31]
    with pytest.raises(RuntimeError, match="offsets must be a CPU tensor"):
        probe.shifted(x, 3, offsets.npu())


def test_a_symbolic_integer_gives_a_symbolic_shape():
    compiled = torch.compile(
        lambda x, y: probe.shifted(x, len(y), y).sum(0), backend="aot_eager", dynamic=True
    )
    for times, stance in ((3, "default"), (5, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert compiled(torch.zeros(2, device="npu"), torch.ones(times).long()).tolist() == [times] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_of_lists_are_derived(dtype):
    factors, shared = [leaf(3, 4, dtype=dtype) for _ in range(3)], leaf(4, dtype=dtype)
    check(probe.products, lambda factors, shared: [x.sin() * shared for x in factors], factors, shared)
    factors = [x.detach().npu().requires_grad_() for x in factors]
    grads = torch.autograd.grad(probe.products(factors, shared.detach().npu())[1].sum(), factors)
    assert [grad.any().item() for grad in grads] == [False, True, False]


@pytest.mark.parametrize("compiled", [False, True])
def test_writes_survive_the_compiler_whether_marked_or_not(compiled):
    def step(total, values):
        probe.accumulate(total, values)
        return probe.accumulate(probe.double_(total), values)

    total, values = torch.ones(2, 2, device="npu")
    old, new = (torch.compile(step, fullgraph=True) if compiled else step)(total, values.clone())
    assert (old.tolist(), total.tolist()) == ([4, 4], [5, 5]) and new.data_ptr() == total.data_ptr()
    assert total._version > 0


def test_a_workspace_is_device_memory_for_the_length_of_the_call():
    total = torch.ones(2, device="npu")
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    probe.accumulate(total, total.clone(), 4 << 20)
    assert torch.npu.max_memory_allocated() - before > 4 << 20 and torch.npu.memory_allocated() == before


def test_a_packed_argument_has_the_shape_of_its_values():
    packed = torch.tensor([[0x21, 0x83]], dtype=torch.uint8, device="npu")
    assert probe.codes(packed, torch_npu.float4_e2m1fn_x2).tolist() == [[1, 2, 3, 8]]
    assert probe.codes(packed, torch_npu.uint1).shape == (1, 16) and probe.codes(packed).equal(packed)
    with pytest.raises(RuntimeError, match="input must be uint8, uint1 or float4_e2m1fn_x2, but is hifloat8"):
        probe.codes(packed, torch_npu.hifloat8)


def test_another_series_raises():
    with pytest.raises(RuntimeError, match=r"(?s)for the series 950, and Ascend910B3 is of A2.*ERR01007"):
        probe.on_the_950(torch.ones(2, device="npu"))
