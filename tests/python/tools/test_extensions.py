"""C++ extensions, what stands in for MindSpeed's, and static kernels."""

import types

import pytest
import torch

from anypu._substitutes import mindspeed_ops
from fused.checking import assert_near, on_npu
from support import run_on


def test_an_extension_for_the_host_links_and_one_for_the_card_says_why_not(tmp_path):
    (tmp_path / "host.cpp").write_text('extern "C" int twice(int x) { return 2 * x; }')
    (tmp_path / "card.cpp").write_text("#include <torch_npu/csrc/framework/OpCommand.h>")
    (tmp_path / "typo.cpp").write_text("#include <vectr>")
    code = """
        import ctypes, os, pytest
        from torch.utils.cpp_extension import load
        from torch_npu.utils.cpp_extension import NpuExtension
        flags = [f"-L{os.environ['ASCEND_HOME_PATH']}/lib64", "-lascendcl"]
        extension = NpuExtension("host", ["host.cpp"])
        assert "torch_npu" in extension.libraries and extension.language == "c++"
        flags += [f"-L{each}" for each in extension.library_dirs]
        flags += [f"-l{each}" for each in extension.libraries]
        def build(name):
            return load(name, [f"{name}.cpp"], extra_ldflags=flags, is_python_module=False, verbose=True)
        build("host")
        assert ctypes.CDLL(f"{os.environ['TORCH_EXTENSIONS_DIR']}/host/host.so").twice(4) == 8
        with pytest.raises(RuntimeError, match="'card' is not supported by anypu: it includes torch_npu"):
            build("card")
        with pytest.raises(RuntimeError, match="Error building extension 'typo'"):
            build("typo")
    """
    run_on(code, cwd=tmp_path, TORCH_EXTENSIONS_DIR=str(tmp_path))


def load(name):
    builder = types.ModuleType("builder")
    builder.load = lambda name, sources: ("compiled", name, sources)
    mindspeed_ops.supply(builder)
    return builder.load(name=name, sources=["any.cpp"])


def test_an_extension_without_a_substitute_is_compiled():
    assert load("algorithm") == ("compiled", "algorithm", ["any.cpp"])


@pytest.mark.parametrize("as_list", [False, True])
def test_mindspeeds_grouped_products(as_list):
    x, weight, grad = (torch.randn(shape).bfloat16() for shape in ((5, 4), (2, 4, 6), (5, 6)))
    wide = [each.double().requires_grad_() for each in (x, weight)]
    y = torch.cat([wide[0][:2] @ wide[1][0], wide[0][2:] @ wide[1][1]])
    expected = torch.autograd.grad(y, wide, grad.double())

    x, weight, grad, ends = on_npu((x, weight, grad, torch.tensor([2, 5])))
    extension, groups = load("grouped_matmul"), [2, 5] if as_list else ends
    assert_near(extension.npu_gmm([x], [weight], [], groups, 0, 0)[0], y)
    (of_x,), (of_weight,), _ = extension.npu_gmm_backward([grad], [x], [weight], groups, 0)
    total = torch.ones(8, 6, device="npu")
    load("npu_groupmatmul_add_fp32").npu_groupmatmul_add_fp32(x, grad, ends, total)
    for found, wanted in zip(
        (of_x, of_weight, total.view(2, 4, 6) - 1), (*expected, expected[1]), strict=True
    ):
        assert_near(found, wanted)


@pytest.mark.parametrize(("amsgrad", "dtype"), [(False, torch.bfloat16), (True, torch.float)])
def test_mindspeeds_adam_w(amsgrad, dtype):
    expected = torch.linspace(-1, 1, 6, dtype=torch.float64)
    optimizer = torch.optim.AdamW([expected], 0.1, (0.8, 0.7), 1e-3, 0.2, amsgrad)
    weight, *state = (x.float().npu() for x in (expected, *torch.zeros(3, 6)))
    for step, scale in enumerate((4, 1, 0.5), 1):
        expected.grad = torch.arange(6.0).double() * scale
        optimizer.step()
        given = weight, expected.grad.to(dtype).npu(), *state, torch.tensor(step).npu()
        load("npu_apply_fused_adamw_v2").npu_apply_fused_adamw_v2(
            *given, 0.1, 0.8, 0.7, 0.2, 1e-3, amsgrad, False
        )
    assert_near(weight, expected)


def test_mindspeeds_attention_takes_its_arguments_in_its_own_order():
    wide = [torch.randn(1, 2, 4, 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    y = torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=True, scale=0.5)
    expected = y, *torch.autograd.grad(y, wide, y.detach())

    extension, given = load("fusion_attention_v2"), [each.detach().float().npu() for each in wide]
    masks, band = (2, "BNSD", None, None, torch.ones(4, 4).triu(1).bool().npu()), (0.5, 1.0, 9, 9, 0)
    rest = None, None, None, 0, True, False, 1, None, None
    y, *statistics, seed, offset, count = extension.npu_fusion_attention_v2(*given, *masks, *band, *rest)
    *gradients, of_bias = extension.npu_fusion_attention_grad_v2(
        *given, y, *masks, *statistics, y, *band, seed, offset, count, *rest
    )
    assert of_bias is None
    for found, wanted in zip((y, *gradients), expected, strict=True):
        assert_near(found, wanted)


def test_static_kernels_make_their_folder_and_change_nothing(tmp_path, monkeypatch):
    from torch_npu._inductor.npu_static_kernel import StaticKernelCompiler, safe_resolve_output_dir

    monkeypatch.chdir(tmp_path.resolve())
    with pytest.raises(ZeroDivisionError), StaticKernelCompiler() as compiler:
        torch.ones(2).npu().sum().item() / 0
    assert list(tmp_path.resolve().glob("*_kernel_aot_optimization_build_outputs")) == [compiler.result_root]
    (tmp_path / "link").symlink_to(compiler.result_root)
    for path, reason in {"a/../b": r"\.\.", "a\0": "null byte", "link/a": "symlink"}.items():
        with pytest.raises(ValueError, match=reason):
            safe_resolve_output_dir(path)
    with pytest.raises(RuntimeError, match="failed to create"):
        safe_resolve_output_dir("no/parent")


@pytest.mark.parametrize("backend", ["inductor", "npugraphs"])
def test_the_flag_of_static_kernels_makes_one_folder_for_a_compiled_function(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.resolve())
    monkeypatch.setattr(torch.npu.aclnn, "_use_static_aclnn_kernel", True)
    # Inductor needs no compiler for a product.
    square, x = torch.compile(lambda x: x @ x, backend=backend), torch.randn(5, 5)
    for _ in range(2):
        torch.testing.assert_close(square(x.npu()).cpu(), x @ x)
    assert len(list(tmp_path.glob("*_kernel_aot_optimization_build_outputs"))) == 1


def test_static_kernels_are_chosen_from_a_folder(tmp_path):
    torch.npu._aclnn_reselect_static_kernel()
    torch.npu._aclnn_reselect_static_kernel_with_path(str(tmp_path))
    bad = {tmp_path: "a string", "a\0": "null byte", f"{tmp_path}/no": "to resolve", __file__: "a directory"}
    for path, reason in bad.items():
        with pytest.raises(RuntimeError, match=reason):
            torch.npu._aclnn_reselect_static_kernel_with_path(path)
