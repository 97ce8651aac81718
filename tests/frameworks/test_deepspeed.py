"""DeepSpeed on two ranks. Run as a script, this file is the job."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

BIN = Path(sys.executable).parent
ZERO_3 = {
    "train_micro_batch_size_per_gpu": 4,
    "bf16": {"enabled": True},
    "gradient_clipping": 1,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 1 << 20, "overlap_comm": False},
}


def train_with_zero_3():
    import deepspeed

    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    deepspeed.init_distributed("hccl")
    model = torch.nn.Sequential(torch.nn.Linear(512, 4096), torch.nn.SiLU(), torch.nn.Linear(4096, 512))
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=ZERO_3
    )
    # Only now, since the set-up prints tensors, and how it does that depends on their values.
    torch.npu.memory._record_memory_history(context=None)
    # Autograd's own thread would free its last tensors at no fixed point.
    torch.autograd.set_multithreading_enabled(False)
    for _ in range(3):
        engine.backward(engine(torch.randn(4, 512).bfloat16().npu()).float().square().mean())
        engine.step()
    trace = torch.npu.memory._snapshot()["device_traces"][torch.npu.current_device()]
    steps = [
        (step["action"], step["size"]) for step in trace if step["action"] in ("alloc", "free_requested")
    ]
    Path(f"trace{os.environ['RANK']}.json").write_text(json.dumps([*steps, torch.npu.max_memory_allocated()]))


def traces_of(folder, *options):
    folder.mkdir()
    command = [
        sys.executable,
        "-m",
        "anypu",
        "run",
        "--nproc",
        "2",
        "--fail-on",
        "refused",
        *options,
        __file__,
    ]
    subprocess.run(command, cwd=folder, check=True, timeout=600)
    return [json.loads((folder / f"trace{rank}.json").read_text()) for rank in range(2)]


def test_a_dry_run_of_zero_3_allocates_as_a_real_one(tmp_path):
    real = traces_of(tmp_path / "real")
    assert traces_of(tmp_path / "dry", "--dry-run") == real and len(real[0]) > 200


def test_the_cpu_adam_builds_and_steps_as_pytorchs(tmp_path, monkeypatch):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    start, gradient = torch.randn(2, 999)
    weights = [torch.nn.Parameter(start.clone()) for _ in range(2)]
    for weight, kind in zip(weights, (DeepSpeedCPUAdam, torch.optim.AdamW), strict=True):
        weight.grad = gradient.clone()
        kind([weight], lr=0.1, weight_decay=0.01).step()
    torch.testing.assert_close(*weights)


if __name__ == "__main__":
    train_with_zero_3()
