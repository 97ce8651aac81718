"""A program's own definition of an operator works whether or not anypu has that name."""

import gc

import pytest
import torch

from support import ROOT, run_on, run_plain


def check_definitions_after_switching_on():
    import torch_npu

    x, gamma = torch.randn(2, 4, device="npu", requires_grad=True), torch.ones(4, device="npu")
    built_in = torch_npu.npu_swiglu(x)
    imported_earlier, _ = torch_npu.npu_swiglu, torch.ops.npu.npu_swiglu.default

    library = torch.library.Library("npu", "FRAGMENT")
    library.define("npu_swiglu(Tensor self, float factor=3) -> Tensor")
    library.impl("npu_swiglu", lambda x, factor=3: x * factor, "CompositeImplicitAutograd")
    for operator in (torch_npu.npu_swiglu, torch.ops.npu.npu_swiglu.default, imported_earlier):
        assert operator(self=x).equal(x * 3)
    assert torch.compile(lambda x: torch_npu.npu_swiglu(x, 2), backend="aot_eager")(x).equal(x * 2)
    assert torch.autograd.grad(built_in.sum(), x)[0].shape == x.shape

    del library
    gc.collect()
    assert torch_npu.npu_swiglu(x).equal(built_in) and torch.ops.npu.npu_swiglu(self=x).equal(built_in)

    @torch.library.custom_op("npu::npu_scatter_pa_kv_cache", mutates_args=["cache"])
    def write(cache: torch.Tensor) -> None:
        cache.fill_(5)

    write.register_fake(lambda cache: None)
    cache = torch.zeros(2, device="npu")
    torch_npu.npu_scatter_pa_kv_cache(cache)
    assert cache.tolist() == [5, 5]

    # anypu's forward operator then has the program's gradient.
    schema = "(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)"
    torch.library.define("npu::npu_rms_norm_backward", schema)
    torch.library.impl("npu::npu_rms_norm_backward", "npu", lambda dy, x, gamma, rstd: (x * 7, gamma * 1))
    assert torch.autograd.grad(torch_npu.npu_rms_norm(x, gamma)[0].sum(), x)[0].equal(x * 7)

    with pytest.raises(RuntimeError):
        torch.library.Library("npu", "FRAGMENT").define("npu_fast_gelu(Tensor) ->")
    assert torch_npu.npu_fast_gelu(x).shape == x.shape
    # DTensor's rules are for anypu's operators only.
    import torch.distributed.tensor as tensor

    assert tensor.DTensor


def test_defined_after_switching_on():
    code = "from fused import test_own_definitions as cases; cases.check_definitions_after_switching_on()"
    run_on(code, cwd=ROOT / "tests" / "python")


def test_defined_before_switching_on():
    code = """
        import anypu, torch
        library = torch.library.Library("npu", "FRAGMENT")
        library.define("npu_swiglu(Tensor self) -> Tensor")
        library.impl("npu_swiglu", torch.neg, "CompositeImplicitAutograd")
        anypu.npu.enable()
        import torch_npu
        assert torch_npu.npu_swiglu(self=torch.ones(2).npu()).tolist() == [-1, -1]
    """
    run_plain(code)
