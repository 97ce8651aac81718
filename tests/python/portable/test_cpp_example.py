"""The C++ example, built against the installed package outside the checkout."""

import re
import sys

import pytest

from portable.launch import TESTS, free_port, mpirun, output_of


@pytest.fixture(scope="module")
def program(build_outside):
    return build_outside(TESTS.parents[1] / "examples/cpp") / "train"


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


@pytest.fixture(scope="module")
def losses_alone(program):
    output = output_of([program], ANYPU_DEVICE="cpu")
    assert "rank 0 of 1 on cpu" in output
    return losses(output)


def test_it_learns_without_python(program, losses_alone):
    assert losses_alone[-1] < losses_alone[0] / 10
    assert "python" not in " ".join(re.findall(r"^\s*(\S+)", output_of(["ldd", program]), re.MULTILINE))


def torchrun(ranks):
    master = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [sys.executable, "-m", "torch.distributed.run", *master, "--nproc-per-node", ranks, "--no-python"]


@pytest.mark.parametrize(("launcher", "ranks"), [(torchrun, 2), (mpirun, 3)])
def test_several_ranks_learn_the_same(program, losses_alone, launcher, ranks):
    output = output_of([*launcher(ranks), program], ANYPU_DEVICE="cpu")
    assert all(f"rank {rank} of {ranks} on cpu" in output for rank in range(ranks))
    assert losses(output) == pytest.approx(losses_alone, abs=1e-3)


def test_it_runs_on_npu(program, losses_alone):
    output = output_of(["anypu", "run", "--nproc", 2, program])
    assert all(f"rank {rank} of 2 on npu:{rank}" in output for rank in range(2))
    assert losses(output) == pytest.approx(losses_alone, abs=1e-3)
