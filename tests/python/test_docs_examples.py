"""Runs the code blocks of the README and the docs. A block that is a fragment gets its surroundings here."""

import re
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from portable.launch import free_port
from support import ANYPU, ROOT, run

# test_tutorial.py runs this page, and so what other pages repeat from it.
TUTORIAL = ROOT / "docs" / "tutorial.md"
# Their commands need the environments of `make vllm` and `make mindspeed`, whose tests do as they do.
ELSEWHERE = {ROOT / "docs" / "vllm.md", ROOT / "docs" / "mindspeed.md"}
PAGES = [ROOT / "README.md", *sorted(set((ROOT / "docs").glob("*.md")) - ELSEWHERE)]
BLOCKS = {
    f"{page.stem}-{index}": block
    for page in PAGES
    for index, block in enumerate(re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S))
    if block[0] not in ("mermaid", "text")  # A diagram or a message, which has nothing to run.
    and block[1] not in TUTORIAL.read_text()
}
LOCAL = {
    "GLOO_SOCKET_IFNAME": "lo",
    "CMAKE_CXX_COMPILER_LAUNCHER": shutil.which("ccache") or "",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "PET_MASTER_ADDR": "127.0.0.1",
    "PET_MASTER_PORT": str(free_port()),
}
RANK_OF_ONE = {"RANK": "0", "WORLD_SIZE": "1"}
# What comes before and after a Python block.
SURROUNDINGS = {
    "distributed-2": ("", "rpc.shutdown()"),
    "hifloat8-0": ("import torch; x = torch.randn(9)", "assert (small - x).abs().max() < 0.5"),
    "portable-api-1": ("import anypu; download_or_load = list", "assert dataset == []"),
    "silent-corruption-0": ("import anypu, torch; a = b = torch.eye(3); c = 2 * a", "assert not check.ok"),
    "silent-corruption-1": ("import anypu, torch; model = torch.nn.Linear(2, 2)", ""),
    "silent-corruption-2": (
        "import anypu, torch; x = torch.eye(3, device='npu:1'); train = lambda: [x @ x for _ in range(101)]",
        "",
    ),
}
JOINS = "r.init_rpc('worker1', r.BackendType.NPU_TENSORPIPE, 1, 2)"
OTHER_WORKER = f"""
    import subprocess, sys
    subprocess.Popen([sys.executable, "-c", "import torch.distributed.rpc as r; {JOINS}; r.shutdown()"])
"""
TRAIN = """
import os, torch, torch_npu
if "RANK" in os.environ:
    torch.distributed.init_process_group("hccl")
torch.nn.Linear(2, 2).npu()(torch.ones(2).npu()).sum().backward()
"""
# Commands that other suites, or the one that is running, carry out.
RUN_ELSEWHERE = ("make demo", "make test", "pip install .", "anypu run --on cuda")


def blocks_in(*languages):
    return [name for name, (language, _) in BLOCKS.items() if language in languages]


@pytest.mark.parametrize("name", blocks_in("python"))
def test_python(name, tmp_path):
    code, (before, after) = BLOCKS[name][1], SURROUNDINGS.get(name, ("", ""))
    before += textwrap.dedent(OTHER_WORKER) if "init_rpc" in code else ""
    (script := tmp_path / "test_example.py").write_text(f"{before}\n{code}\n{after}\n")
    loopback = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "TP_SOCKET_IFNAME": "lo",
    }
    if "def test_" in code:
        assert (
            "1 passed"
            in run(sys.executable, "-m", "pytest", "--npu=2", "--npu-sanitize", cwd=tmp_path).stdout
        )
        return
    launcher = (
        [ANYPU, "run", "--on", "cpu", "--devices", "2"]
        if re.search(r"\bnpu\b|torch_npu", code)
        else [sys.executable]
    )
    output = run(*launcher, script, **loopback, **RANK_OF_ONE if "init_process_group" in code else {}).stdout
    assert all(promised in output for promised in re.findall(r"print\(.*\)  # (.*)", code))
    assert output.endswith(" 3.0\n") or not name.startswith("README")


@pytest.mark.parametrize("name", blocks_in("sh", "console"))
def test_commands(name, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "test_mine.py").write_text(
        "import torch\ndef test():\n    assert torch.npu.device_count() == 4"
    )
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    lines = [line.removeprefix("$ ") for line in BLOCKS[name][1].splitlines() if line]
    commands = [line for line in lines if not line.startswith(RUN_ELSEWHERE)]
    path = shlex.quote(str(Path(sys.executable).parent))
    run("bash", "-ec", "\n".join([f"PATH={path}:$PATH", *commands]), cwd=tmp_path, **LOCAL)


def test_the_cmake_block_is_from_the_example():
    [name] = blocks_in("cmake")
    assert set(BLOCKS[name][1].splitlines()) <= set(
        (ROOT / "examples/cpp/CMakeLists.txt").read_text().splitlines()
    )


def test_the_workflows_test_step(tmp_path):
    [name] = blocks_in("yaml")
    command, variable, reports = re.search(
        r'run: (pytest.*)\n +env: {(\w+): "(.*)"}', BLOCKS[name][1]
    ).groups()
    (tmp_path / "test_mine.py").write_text(
        "import torch\ndef test():\n    assert torch.ones(2).npu().sum() == 2"
    )
    run(sys.executable, "-m", *command.split(), cwd=tmp_path, **{variable: reports})
    used = re.findall(r"(?:cat|sarif_file:|path:) ([\w.]+)", BLOCKS[name][1])
    assert used == reports.split(",") and all((tmp_path / report).is_file() for report in used)


def test_every_block_is_of_a_kind_that_is_run():
    assert set(blocks_in("python", "sh", "console", "cmake", "yaml")) == set(BLOCKS) >= set(SURROUNDINGS)
