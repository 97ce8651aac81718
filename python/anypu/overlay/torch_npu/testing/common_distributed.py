"""For tests that run on several devices or ranks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from torch_npu import npu

from .common_utils import _skipping, _Test


class TestSkip(NamedTuple):
    exit_code: int
    message: str


TEST_SKIPS = {
    "multi-npu": TestSkip(75, "It needs more devices"),
    **{f"multi-npu-{count}": TestSkip(75, f"It needs {count} devices") for count in range(1, 9)},
    "hccl": TestSkip(76, "It needs HCCL"),
    "known_issues": TestSkip(77, "It has a known issue"),
}


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[_Test], _Test]:
    def reason() -> str | None:
        return f"It needs {npu_number_needed} devices" if npu.device_count() < npu_number_needed else None

    return functools.partial(_skipping, reason=reason)


def init_pg(backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "file://") -> None:
    """The ranks meet through that file. With hccl, each takes the device of its number."""
    if backend not in ("hccl", "gloo"):
        raise RuntimeError(f"Backend {backend} not supported: it must be hccl or gloo")
    if backend == "hccl":
        if npu.device_count() < world_size:
            raise RuntimeError(f"{world_size} ranks need as many devices, and there are {npu.device_count()}")
        npu.set_device(rank)
    dist.init_process_group(backend, f"file://{file_name}", world_size=world_size, rank=rank)


def with_comms(func: _Test) -> _Test:
    """For a method of a test case that has `world_size`, `rank`, `file_name` and `destroy_pg`."""

    @functools.wraps(func)
    def test(self: Any, *args: Any, **kwargs: Any) -> None:
        backend = "hccl" if npu.device_count() >= self.world_size else "gloo"
        init_pg(backend, self.world_size, self.rank, self.file_name)
        npu.manual_seed(0)
        func(self, *args, **kwargs)
        self.destroy_pg()

    return test
