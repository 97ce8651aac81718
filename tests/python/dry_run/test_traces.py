"""A dry run asks of the allocator exactly what a real run does."""

import pytest

from distributed.ranks import joined
from dry_run.models import trace_of
from support import ROOT, run_on


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    yield from joined(2, "hccl", tmp_path_factory)


@pytest.mark.parametrize("name", ["plain", "autocast", "checkpointing"])
def test_one_device(job, real, name):
    [(found, peak)], [(expected, real_peak)] = (ranks.run(trace_of, name, on=[0]) for ranks in (job, real))
    assert found == expected and peak == real_peak > 20 << 20


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "tensor_parallel", "pipeline"])
def test_two_ranks(job, real, name):
    for (found, _), (expected, _) in zip(job.run(trace_of, name), real.run(trace_of, name), strict=True):
        assert found == expected and max(size for _, size in found) > 1 << 20


def test_experts_are_within_five_percent(job, real):
    [(_, peak)], [(_, real_peak)] = (ranks.run(trace_of, "experts", on=[0]) for ranks in (job, real))
    assert peak == pytest.approx(real_peak, rel=0.05)


PLAYED = """
import os, torch, torch.distributed as dist
from dry_run.models import trace_of
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
traces = [trace_of(name)[0] for name in ("fsdp2", "tensor_parallel")]
if dist.get_rank():
    print(traces)
"""


def test_a_played_rank_matches_that_of_a_whole_run():
    played, whole = (
        run_on(PLAYED, "--dry-run", *options.split(), cwd=ROOT / "tests" / "python").stdout
        for options in ("--world 2 --ranks 1", "--nproc 2")
    )
    assert played == whole and played.count("alloc") > 500
