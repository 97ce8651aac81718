"""A run's children have the device, and share its report."""

import json
import shlex
import sys

from support import ANYPU, run

PYTHON = shlex.quote(sys.executable)
CAST = "import torch; torch.ones(1).npu().double()"


def rules_by_process(report):
    processes = json.loads(report.read_text())["processes"]
    return [sorted({each["rule"] for each in process["findings"]} - {"host-sync"}) for process in processes]


def test_a_child_keeps_the_device_whatever_it_does_to_the_path():
    # Frameworks look for the package before they import PyTorch.
    finds = shlex.quote("import importlib.util as u; print(u.find_spec('torch_npu') is not None)")
    ways = [f"PYTHONPATH=. {PYTHON}", f"env -u PYTHONPATH {PYTHON}", f"{PYTHON} -I", f"{PYTHON} -E"]
    uses = shlex.quote(
        "import torch; print(torch.accelerator.current_accelerator(), torch.npu.device_count())"
    )
    script = "; ".join([*(f"{way} -c {finds}" for way in ways), f"PYTHONPATH=. {PYTHON} -I -c {uses}"])
    assert run(ANYPU, "run", "--devices", "3", "sh", "-ec", script).stdout == "True\n" * 4 + "npu 3\n"
    without = f"env -u ANYPU_DEVICES -u PYTHONPATH {PYTHON} -c {finds}"
    assert run(ANYPU, "run", "sh", "-ec", without).stdout == "False\n"


def test_the_variables_that_the_docs_name_for_tox_are_enough():
    code = """if True:
        import os, subprocess, sys
        kept = {name: value for name, value in os.environ.items() if "ANYPU_" in name or name == "LD_PRELOAD"}
        subprocess.run([sys.executable, "-c", "import torch; print(torch.npu.device_count())"], env=kept)
    """
    assert run(ANYPU, "run", "--devices", "2", sys.executable, "-c", code).stdout == "2\n"


def test_each_command_of_a_shell_has_a_report_of_its_own(tmp_path):
    report, first = tmp_path / "report.json", tmp_path / "first.json"
    parent = f"import subprocess, sys; [subprocess.run([sys.executable, '-c', {CAST!r}]) for _ in range(2)]"
    script = f'eval "$("$0" env --report {report})"; "$1" -c "$2"; cp {report} {first}; "$1" -c "$3"'
    run("sh", "-ec", script, ANYPU, sys.executable, parent, "import torch; torch.ones(1).npu()")
    assert rules_by_process(first) == [["float64-cast"]] * 2
    assert rules_by_process(report) == [[]]


def test_the_ranks_of_another_launcher_share_a_shells_report():
    name = shlex.quote("import os; print(os.environ['_ANYPU_RUN'])")
    rank = f"PMIX_NAMESPACE=$job OMPI_COMM_WORLD_RANK=$rank {PYTHON} -c {name}"
    script = f'eval "$("$0" env)"; for job in a b; do for rank in 0 1; do {rank}; done; done'
    first, second, third, fourth = run("sh", "-ec", script, ANYPU).stdout.split()
    assert first == second != third == fourth


def test_an_inner_run_adds_to_the_report_and_an_idle_run_empties_it(tmp_path):
    report = tmp_path / "report.json"
    run(
        ANYPU,
        "run",
        "--report",
        report,
        "sh",
        "-ec",
        '"$0" -c "$1"; "$2" run true',
        sys.executable,
        CAST,
        ANYPU,
    )
    assert rules_by_process(report) == [["float64-cast"]]
    run(ANYPU, "run", "--report", report, "true")
    assert rules_by_process(report) == []


def test_an_inner_run_has_a_device_for_each_rank_unless_the_outer_one_chose():
    inner = [ANYPU, "run", "--nproc", "2", "printenv", "ANYPU_DEVICES"]
    assert run(ANYPU, "run", *inner).stdout == "2\n2\n"
    assert run(ANYPU, "run", "--devices", "1", *inner).stdout == "1\n1\n"
