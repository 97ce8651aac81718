"""The substitutes for other projects' card-only parts, and their place in the report."""

import importlib
import json
import re

import pytest
import torch

from anypu._native import C
from support import ROOT, run_on, run_plain

PACKAGES = [name for name, is_package, _, _ in C.npu.substitutes() if is_package]


def test_each_row_has_its_files_and_its_line_in_the_docs():
    folder = ROOT / "python/anypu/_substitutes"
    with_files = {name for name, is_package, supplied, _ in C.npu.substitutes() if is_package or supplied}
    assert {path.stem for path in folder.iterdir() if not path.name.startswith("_")} == with_files
    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/substitutes.md").read_text(), re.MULTILINE)
    assert documented == [row[0] for row in C.npu.substitutes()]


@pytest.mark.parametrize("name", PACKAGES)
def test_a_substitute_has_no_name_that_it_was_not_given(name):
    with pytest.raises(AttributeError):
        importlib.import_module(name).no_such_name  # noqa: B018
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"{name}.no_such_module")


def test_they_come_with_the_device_and_yield_to_installed_packages(tmp_path):
    (tmp_path / "torchair.py").write_text("is_real = True")
    (tmp_path / "vllm_ascend/device_allocator").mkdir(parents=True)
    (tmp_path / "vllm_ascend/device_allocator/camem.py").write_text(
        "camem_available = False\ninit_module = lib_name = None"
    )
    code = f"""
        import importlib.util, sys, anypu
        assert not any(map(importlib.util.find_spec, {PACKAGES}))
        anypu.npu.enable()
        assert not set({PACKAGES}) & set(sys.modules) and "triton" not in sys.modules
        sys.path.append({str(tmp_path)!r})
        import torchair, npugraph_ex
        from vllm_ascend.device_allocator import camem
        assert torchair.is_real and "anypu" in npugraph_ex.__file__ and callable(camem.init_module)
    """
    run_plain(code)


@pytest.mark.parametrize(
    ("package", "options"),
    [("torchair", None), ("npugraph_ex", None), ("npugraph_ex", {"force_eager": True})],
)
def test_a_graph_compiler_gives_the_eager_result(package, options):
    def step(x, total):
        total += x.sum()
        return x.sin() @ x.T

    torch._dynamo.reset()
    compiler = importlib.import_module(package)
    backend = compiler.get_npu_backend(compiler_config=compiler.CompilerConfig())
    compiled = torch.compile(step, backend=backend, options=options, fullgraph=True)
    total, expected_total = torch.zeros((), device="npu"), torch.zeros(())
    for x in torch.randn(2, 3, 4):
        torch.testing.assert_close(compiled(x.npu(), total).cpu(), step(x, expected_total))
    torch.testing.assert_close(total.cpu(), expected_total)


def test_options_are_checked_and_stored():
    import npugraph_ex
    import torchair

    config = torchair.CompilerConfig()
    config.mode = "reduce-overhead"
    config.debug.aclgraph.clone_input = False
    assert config.mode.value == "reduce-overhead" and not config.debug.aclgraph.clone_input
    assert torchair.CompilerConfig().debug.aclgraph.clone_input
    with pytest.raises(ValueError, match="must be one of"):
        config.mode = "fast"
    with pytest.raises(ValueError, match="has no option run_eager"):
        config.debug.run_eager = True
    with pytest.raises(TypeError, match="must be a npugraph_ex"):
        npugraph_ex.get_npu_backend(compiler_config=config)
    with pytest.raises(TypeError, match="takes functions"):
        npugraph_ex.register_replacement(torch.sin, None, [])
    with pytest.raises(RuntimeError, match=r"(?s)generated for a card.*ERR00007"):
        npugraph_ex.npu_fx_compiler._CompiledFxGraph.load_artifacts(None)


def test_every_form_of_the_report_lists_those_that_ran(tmp_path):
    code = """
        import torch, torchair, npugraph_ex
        torch.ones(2, device="npu")
        for _ in range(3):
            npugraph_ex.register_replacement(torch.sin, torch.sin, [])
    """
    reports = ("--report", "r.json,r.md,r.html")
    terminal = run_on(code, *reports, "--expect", "npugraph_ex", cwd=tmp_path).stderr
    assert "1 call; substitutes: npugraph_ex; peak memory" in terminal
    assert "1 call on the npu device; vendor operators: none; collectives: none; " in terminal
    assert "substitutes: npugraph_ex (3)." in terminal
    [process] = json.loads((tmp_path / "r.json").read_text())["processes"]
    assert [call["kind"] for call in process["calls"]] == ["pytorch"]
    [listed] = process["substitutes"]
    assert (listed["operator"], listed["count"]) == ("npugraph_ex::register_replacement", 3)
    row = f"| `npugraph_ex` | `register_replacement` | 3 | {listed['untested']} |"
    assert row in (tmp_path / "r.md").read_text()
    page = (tmp_path / "r.html").read_text()
    assert "<td><code>npugraph_ex</code></td>" in page and "torchair" not in page
