"""Runs the same cases on every device and back end, each in processes of its own."""

import pytest

from portable import device_cases, dist_cases
from portable.launch import Outcomes, case_names, torchrun_environments

DEVICES = ["cpu", "npu", "cuda", "foreign-npu", "foreign-acme"]

# Device, back end, ranks.
JOBS = [
    *[("cpu", "gloo", size) for size in (1, 2, 3)],
    *[("cpu", "shm", size) for size in (1, 3)],
    *[("npu", "hccl", size) for size in (2, 3)],
    ("npu", "gloo", 2),
    ("foreign-npu", "gloo", 3),
    ("cuda", "gloo", 2),
    ("cuda", "nccl", 1),
]


@pytest.fixture(scope="module", params=DEVICES)
def on_device(request, variables_for, tmp_path_factory):
    device = request.param
    return Outcomes(tmp_path_factory.mktemp("device"), device_cases, device, [variables_for(device)])


@pytest.fixture(scope="module", params=JOBS, ids=lambda job: "-".join(map(str, job)))
def in_job(request, variables_for, tmp_path_factory):
    device, backend, size = request.param
    environments = torchrun_environments(size, **variables_for(device))
    return Outcomes(tmp_path_factory.mktemp("job"), dist_cases, device, environments, backend)


@pytest.mark.parametrize("case", case_names(device_cases))
def test_device(on_device, case):
    on_device.check(case)


@pytest.mark.parametrize("case", case_names(dist_cases))
def test_dist(in_job, case):
    in_job.check(case)


def test_every_rank_ends_cleanly(in_job):
    assert all(status == 0 for status, _ in in_job.processes), in_job.processes
