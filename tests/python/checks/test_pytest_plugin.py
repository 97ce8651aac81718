import sys
import textwrap

from support import run

SUITE = """
    import contextlib, os, pytest, torch
    import torch.distributed as dist

    def test_swallows_a_race():
        x = torch.ones(9, device="npu")
        with contextlib.suppress(RuntimeError), torch.npu.stream(torch.npu.Stream()):
            x.sum()

    def test_leaves_an_error_queued():
        x = torch.ones(9, device="npu")
        x[x.long() * 99]

    def test_innocent():
        assert torch.ones(9, device="npu").sum() == 9

    @pytest.mark.npu_ranks(2)
    @pytest.mark.parametrize("waits", [True, False])
    def test_on_ranks(waits):
        x = torch.ones(9, device="npu")
        work = dist.all_reduce(x, async_op=True)
        if waits or dist.get_rank() == 0:
            work.wait()
        assert x.sum() == 18
        dist.barrier()
"""


def test_it_fails_exactly_the_guilty_tests_and_shows_the_failing_rank(tmp_path):
    (tmp_path / "test_suite.py").write_text(textwrap.dedent(SUITE))
    output = run(
        sys.executable, "-m", "pytest", "--npu=2", "--npu-sanitize", "-v", cwd=tmp_path, status=1
    ).stdout
    for line in [
        "test_swallows_a_race FAILED",
        "test_leaves_an_error_queued FAILED",
        "test_innocent PASSED",
        "test_on_ranks[True] PASSED",
        "Rank 1 of 2 failed",
        ">       assert x.sum() == 18",
        "call wait() on the collective's work",
    ]:
        assert line in output
