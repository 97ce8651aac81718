"""DDP and FSDP2 on two ranks have no races, and no schedule changes their results."""

import json

from support import ROOT, run_plain

# Each rank is forked before its device is switched on, which saves importing PyTorch for every seed.
DRIVER = """
    import json, os, tempfile, torch, torch._dynamo, torch.distributed as dist, anypu
    from torch.distributed.fsdp import fully_shard

    def train(wrap):
        torch.manual_seed(0)
        model = wrap(torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3))).npu())
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
        for step in range(3):
            batch = torch.ones(4, 16).npu(non_blocking=True) * (step + dist.get_rank())
            losses.append(model(batch).square().mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return [loss.item() for loss in losses]

    def shard(model):
        for layer in model:
            fully_shard(layer)
        return fully_shard(model)

    def be_rank(rank, store, options):
        anypu.npu.enable(devices=2, **options)
        torch.npu.set_device(rank)
        dist.init_process_group("hccl", store=dist.FileStore(store, 2), rank=rank, world_size=2)
        replicate = lambda model: torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)
        losses = [train(replicate), train(shard)]
        dist.barrier()
        if rank == 0:
            print(json.dumps(losses), flush=True)

    for options in [{}, {"sanitize": True}, *({"shuffle": seed} for seed in range(20))]:
        with tempfile.TemporaryDirectory() as folder:
            context = torch.multiprocessing.get_context("fork")
            store = folder + "/store"
            ranks = [context.Process(target=be_rank, args=(rank, store, options)) for rank in range(2)]
            [rank.start() for rank in ranks]
            [rank.join() for rank in ranks]
            assert [rank.exitcode for rank in ranks] == [0, 0], options
"""


def test_ddp_and_fsdp2_are_clean_and_unchanged_under_20_seeds():
    output = run_plain(DRIVER, cwd=ROOT, OMP_NUM_THREADS="1").stdout
    plain, *checked = map(json.loads, output.splitlines())
    assert checked == [plain] * 21
