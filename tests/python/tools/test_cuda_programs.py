import re
import textwrap
from pathlib import Path

from support import ANYPU, run, run_on

CUDA_SCRIPT = """
    import os, torch, torch.distributed as dist

    assert torch.cuda.is_available() and dist.is_nccl_available()
    assert torch.cuda.amp.grad_scaler.GradScaler is torch.npu.amp.GradScaler
    assert torch.cuda.default_generators[1].device.type == "npu" and dist.distributed_c10d.ProcessGroupNCCL
    rank = int(os.environ["LOCAL_RANK"])
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda(), device_ids=[rank])
    optimizer, scaler = torch.optim.Adam(model.parameters(), lr=0.1), torch.cuda.amp.GradScaler(init_scale=8)
    noise = torch.Generator(device="cuda").manual_seed(rank)
    assert isinstance(noise, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    for _ in range(40):
        x = torch.randn(16, 4, device=f"cuda:{rank}", generator=noise)
        with torch.autocast("cuda"):
            loss = (model(x) - x.sum(1, keepdim=True).to(device)).float().square().mean()
        scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert loss.is_cuda and loss.item() < 0.3 and torch.cuda.max_memory_allocated("cuda") > 0
    with torch.device("cuda"):
        assert torch.ones(1).device == loss.device
    group = dist.new_group(backend="nccl", pg_options=dist.ProcessGroupNCCL.Options())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        dist.all_reduce(x, group=group)
    assert torch.__version__ < "2.12" or any("all_reduce" in event.name for event in profile.events())
    if rank == 0:
        torch.save(model.state_dict(), "cuda")
        assert torch.load("cuda", "cuda:1")["module.bias"].device.index == 1
        print(dist.get_backend(), loss.device)
    dist.destroy_process_group()
"""


def test_an_unmodified_cuda_script_trains_on_two_ranks(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(CUDA_SCRIPT))
    result = run(ANYPU, "run", "--nproc", "2", "train.py", cwd=tmp_path, TORCH_TRANSFER_TO_NPU="1")
    assert result.stdout == "hccl npu:0\n" and (tmp_path / "cuda").exists()


def test_the_toolkits_files_name_the_version_that_the_package_does():
    home = run(ANYPU, "run", "sh", "-c", "echo $ASCEND_HOME_PATH").stdout.strip()
    report = run_on(
        "from torch_npu.utils import collect_env; print(collect_env.get_pretty_env_info())"
    ).stdout
    for info in Path(home).glob("*-linux/ascend_toolkit_install.info"):
        assert re.search(r"^version=.*", info.read_text(), re.MULTILINE)[0] in report
    assert "npu:0: Ascend910B3" in report and "CUDA" not in report


def test_a_gloo_group_beside_nccl():
    code = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.get_backend(), dist.new_group(backend="gloo").name())
    """
    assert run_on(code, TORCH_TRANSFER_TO_NPU="1", GLOO_SOCKET_IFNAME="lo").stdout.endswith("hccl gloo\n")
