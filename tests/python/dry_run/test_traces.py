"""A dry run asks of the allocator exactly what a real run does."""

import json
import sys

import pytest

from distributed.ranks import joined
from dry_run.models import trace_of
from support import ANYPU, ROOT, run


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
import json, os, torch, torch.distributed as dist
from dry_run.models import trace_of
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
print(json.dumps([trace_of(name)[0] for name in ("fsdp2", "tensor_parallel")]))
"""


def test_a_played_rank_matches_that_of_a_whole_run(job):
    options = ["--dry-run", "--world", "2", "--ranks", "1"]
    played = run(ANYPU, "run", *options, sys.executable, "-c", PLAYED, cwd=ROOT / "tests" / "python")
    whole = [job.run(trace_of, name)[1][0] for name in ("fsdp2", "tensor_parallel")]
    assert json.loads(played.stdout) == json.loads(json.dumps(whole))
