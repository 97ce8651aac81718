"""Scripts that never mention anypu, started as their users would start them."""

import json
import re
from pathlib import Path

from portable.launch import free_port
from support import ANYPU, ROOT, run

SCRIPTS = Path(__file__).parent / "scripts"


def reports_of(folder, *command):
    run(ANYPU, "run", *command, folder)
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def test_the_raw_calls_behind_device_helpers(tmp_path):
    reports = reports_of(tmp_path, "--nproc", 2, SCRIPTS / "raw_calls.py")
    assert reports == [{"device": f"npu:{rank}", "gathered": [0] * 6 + [1] * 6} for rank in range(2)]


def test_accelerate_trains_on_two_devices(tmp_path):
    launch = ["accelerate", "launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", free_port()]
    first, second = reports_of(tmp_path, "--devices", 2, *launch, SCRIPTS / "with_accelerate.py")
    assert first == second
    assert first["type"] == "MULTI_NPU"
    assert abs(first["weight"] - 3) < 0.01


def test_the_demo_trains_on_two_ranks():
    output = run(ANYPU, "run", "--nproc", 2, ROOT / "examples/train_transformer.py", "--steps", 30).stdout
    ((first, last),) = re.findall(r"loss: (.*) -> (.*)", output)
    assert float(last) < float(first) - 1.5
