"""The command, its table and its report."""

import json
import pickle
import re
import sys

import pytest

from support import ANYPU, run, run_on, run_plain

GIB = 1 << 30
TRAIN = """\
import sys, torch
model = torch.nn.Sequential(*(torch.nn.Linear(16384, 16384, bias=False) for _ in range(4))).npu()
optimizer = torch.optim.Adam(model.parameters(), foreach=False)
for step in range(1000):
    x = torch.randn(int(sys.argv[1]), 16384, device="npu")
    loss = model(x).sum()
    loss.backward()
    optimizer.step(), optimizer.zero_grad()
    print(step, loss.item())
"""


def dry_run_of(folder, *options, tokens=64, status=0):
    script = folder / "<b>train.py"
    script.write_text(TRAIN)
    reports = ["--report", "fit.json,fit.html,fit.md"]
    result = run(ANYPU, "run", "--dry-run", *reports, *options, script, tokens, cwd=folder, status=status)
    [process] = json.loads((folder / "fit.json").read_text())["processes"]
    return result, process["dry_run"]


def test_a_job_that_fits(tmp_path):
    result, answer = dry_run_of(tmp_path, "--steps", "2", "--sanitize")
    assert result.stdout == "0 1.0\n1 1.0\n"
    assert "This fits on Ascend910B3." in result.stderr and "<b>train.py:9" in result.stderr
    assert "weights 4.00 GiB, gradients 4.00 GiB, optimizer state 11.00 GiB" in result.stderr
    [device] = answer["devices"]
    assert sum(holder["bytes"] for holder in device["live"]) == device["allocated"] <= device["reserved"]
    [weights] = (holder for holder in device["live"] if holder["kind"] == "weights")
    assert weights["line"].endswith(":2 in <module>")
    assert [(read["operator"], read["count"]) for read in answer["unknown_reads"]] == [("aten::item", 2)]
    page = (tmp_path / "fit.html").read_text()
    assert "Will it fit?" in page and "<svg" in page and "<b>train" not in page
    assert "fits, with" in (tmp_path / "fit.md").read_text()
    snapshot = pickle.loads((tmp_path / "fit.rank0.pickle").read_bytes())
    assert snapshot["device_traces"][0][1]["size"] == GIB and snapshot["device_traces"][0][1]["frames"]


def test_a_job_that_does_not(tmp_path):
    result, answer = dry_run_of(tmp_path, tokens=16 * 16384, status=1)
    assert "torch.OutOfMemoryError" in result.stderr and "This runs out of memory" in result.stderr
    shortage = answer["devices"][0]["out_of_memory"]
    assert shortage["requested"] == 16 * GIB and shortage["line"].endswith(":6 in <module>")
    assert shortage["lacking"] / GIB == pytest.approx(4 + 4 * 16 - 60.96, abs=0.05)
    assert "weights 4.00 GiB, activations 48.0" in result.stderr


def test_memory_runs_out_at_the_line_of_a_real_run():
    code = """
        import torch
        kept = [torch.ones(1 << 20, device="npu") for _ in range(5)]
        kept += [x.double() for x in kept]
        kept += [x.repeat(3) for x in kept]
    """
    real, dry = (run_on(code, "--memory", "100MiB", *more, status=1).stderr for more in ([], ["--dry-run"]))
    assert real[real.index("Traceback") :] in dry


def test_what_a_server_keeps_is_no_activation():
    code = "import torch; cache = torch.empty(1 << 30, device='npu'); cache[: 1 << 28].exp()"
    assert "activations 1.00 GiB, buffers 4.00 GiB" in run_on(code, "--dry-run").stderr


def test_a_program_that_fails_otherwise_is_not_said_to_fit():
    result = run_on("import torch; torch.ones(1).npu(); exit(3)", "--dry-run", status=3)
    assert "did not finish" in result.stderr and "fits" not in result.stderr


def test_a_race_is_found_at_full_size():
    code = """
        import torch
        with torch.npu.stream(torch.npu.Stream()):
            x = torch.ones(5 << 30, device="npu")
        x + 1
    """
    assert "Stream race" in run_on(code, "--dry-run", "--sanitize", status=1).stderr


WORLD = """
import os, torch, torch.distributed as dist
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
rank, gloo = dist.get_rank(), dist.new_group(backend="gloo")
dist.all_reduce(count := torch.tensor([3]).npu()), dist.all_reduce(on_cpu := torch.ones(1), group=gloo)
dist.broadcast_object_list(name := [None if rank else "run"], group=gloo)
dist.broadcast_object_list(own := [rank], src=7)
dist.all_gather_object(all_ranks := [None] * 511, rank)
dist.broadcast(flag := torch.tensor([int(rank == 0)]).npu(), 0)
dist.recv(x := torch.empty(1 << 28, device="npu"), 5), dist.send(x, 6)
dist.barrier(), dist.monitored_barrier(gloo)
print(rank, torch.npu.current_device(), count.item(), on_cpu.item(),
      name, own, all_ranks[9], flag.item(), flush=True)
try:
    dist.recv_object_list([None], 5)
except RuntimeError as error:
    assert "--nproc" in str(error)
else:
    exit(1)
"""


def test_two_ranks_of_many():
    result = run_on(WORLD, "--dry-run", "--world", " 511", "--ranks", "510, 0", PYTHONUNBUFFERED="")
    assert sorted(result.stdout.splitlines()) == [
        "0 0 1533 511.0 ['run'] [0] 0 1",
        "510 6 1533 511.0 ['run'] [510] 510 1",
    ]
    assert re.findall(r"^  (rank \d+, npu:\d).* fits", result.stderr, re.M) == [
        "rank 0, npu:0",
        "rank 510, npu:6",
    ]
    assert "480.00 MiB for collectives" in result.stderr


STAGES = """
import os, torch, torch.distributed as dist
torch.npu.set_device(rank := int(os.environ["RANK"]))
dist.init_process_group("hccl")
layers = [torch.nn.Linear(2, 2).npu() for _ in range(2)]
optimizers = [torch.optim.SGD(layer.parameters()) for layer in layers]
while True:
    x = torch.ones(2).npu()
    if rank:
        dist.recv(x, 0), torch.npu.synchronize()
    y = layers[1](layers[0](x))
    if not rank:
        dist.send(y, 1)
    y.sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    os.write(1, b"step ")
"""


def test_steps_end_a_pipeline_cleanly():
    result = run_on(STAGES, "--dry-run", "--nproc", "2", "--steps", "3")
    assert result.stdout == "step " * 6 and "Traceback" not in result.stderr
    assert len(re.findall(r"npu:\d +3 .* fits", result.stderr)) == 2


def test_from_code_and_from_pytest(tmp_path):
    body = "assert torch.ones(10 << 30, device='npu').sum() > 0"
    assert "40.00 GiB" in run_plain(f"import anypu, torch; anypu.npu.enable(dry_run=True); {body}").stderr
    (tmp_path / "test_size.py").write_text(f"import torch\ndef test():\n    {body}")
    assert "This fits" in run(sys.executable, "-m", "pytest", "--npu-dry-run", cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--world 8", "needs --dry-run"),
        ("--dry-run --world 8 --nproc 2", "no --nproc"),
        ("--dry-run --ranks 1", "--world"),
        ("--dry-run --world 0", "from 1 to"),
        ("--dry-run --world 8 --ranks 8", "below 8"),
        ("--dry-run --world 8 --ranks 3-1", "below 8"),
        ("--dry-run --world 99 --ranks 0-98", "at most 32"),
        ("--dry-run --on cuda", "cannot be on cuda"),
        ("--steps 0", "from 1"),
    ],
)
def test_bad_options(options, words):
    assert words in run(ANYPU, "run", *options.split(), "true", status=2).stderr
