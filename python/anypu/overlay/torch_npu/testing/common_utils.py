"""Inputs for tests, and decorators that skip them."""

import atexit
import contextlib
import functools
import itertools
import json
import os
import unittest
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import torch_npu
from torch_npu import npu

_Test = Callable[..., Any]
_Pair = tuple[torch.Tensor, torch.Tensor]


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', 0)}"


def set_npu_device() -> str:
    npu.set_device(get_npu_device())
    return get_npu_device()


def freeze_rng_state() -> contextlib.AbstractContextManager[None]:
    """Restores the CPU's generator after the block."""
    return torch.random.fork_rng(devices=[])


def is_iterable(obj: Any) -> bool:
    try:
        iter(obj)
    except TypeError:
        return False
    return True


def iter_indices(tensor: torch.Tensor) -> Iterable[Any]:
    """Plain numbers for a vector, tuples for more dimensions, and none for a scalar."""
    ranges = [range(size) for size in tensor.shape] or [range(0)]
    return ranges[0] if len(ranges) == 1 else itertools.product(*ranges)


def _on_both(values: Any, device: Any, npu_format: int = -1) -> _Pair:
    on_cpu = torch.from_numpy(np.asarray(values))
    on_npu = on_cpu.to(get_npu_device() if device is None else device)
    return on_cpu, on_npu if npu_format == -1 else torch_npu.npu_format_cast(on_npu, npu_format)


def create_common_tensor(item: Sequence[Any], minValue: float, maxValue: float, device: Any = None) -> _Pair:
    """Uniform values from NumPy's generator. `item` is NumPy's dtype, a format or -1, and the shape."""
    dtype, npu_format, shape = item[:3]
    return _on_both(np.random.uniform(minValue, maxValue, shape).astype(dtype), device, npu_format)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: Any = None,
) -> _Pair:
    """As with the vendor, every dtype but bool, float16 and float32 gives int32."""
    values: Any
    if is_float := dtype in (torch.float16, torch.float32):
        values = np.random.uniform(min_value, max_value, shape).astype(f"float{8 * dtype.itemsize}")
    elif dtype == torch.bool:
        values = np.random.randint(0, 2, shape).astype(bool)
    else:
        values = np.random.randint(min_value, max_value + 1, shape).astype(np.int32)
    if no_zero:
        values[values == 0] = 1
    return _on_both(values, device, npu_format if is_float else -1)


def test_2args_broadcast(fn: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> list[list[Any]]:
    """The function's results on the CPU and on npu, for two pairs of operands that broadcast."""
    results = []
    for shape in ((1, 1, 1), (4, 5)):
        left, right = (create_common_tensor([np.float32, -1, each], 0, 1) for each in ((2, 3, 4, 5), shape))
        results.append([fn(*operands).cpu().numpy() for operands in zip(left, right, strict=True)])
    return results


vars(test_2args_broadcast)["__test__"] = False


def check_operators_in_prof(
    expected_operators: Iterable[str], prof: Any, unexpected_operators: Iterable[str] | None = None
) -> bool:
    """A profile here has PyTorch's names for the operators, and none of a card's kernels."""
    seen = {event.key for event in prof.key_averages()}
    return seen.issuperset(expected_operators) and seen.isdisjoint(unexpected_operators or ())


def get_cycles_per_ms() -> float:
    """For `torch.npu._sleep`, whose cycle is a nanosecond."""
    return 1e6


def _skipping(fn: _Test, reason: Callable[[], str | None]) -> _Test:
    """Asks when the test runs, so that importing it starts no device."""

    @functools.wraps(fn)
    def test(*args: Any, **kwargs: Any) -> Any:
        if why := reason():
            raise unittest.SkipTest(why)
        return fn(*args, **kwargs)

    return test


class SupportedDevices:
    """Takes the names of series: "Ascend910B", "Ascend910_93", "Ascend950" or "Ascend310P"."""

    def __init__(self, supported_devices: list[str]) -> None:
        self.supported_devices = supported_devices

    def _reason(self) -> str | None:
        name = npu.get_device_name(0)
        series = next((each for each in ("Ascend910_93", "Ascend950") if name.startswith(each)), name[:10])
        return (
            None if series in self.supported_devices else f"It needs {self.supported_devices}, not {series}"
        )

    def __call__(self, fn: _Test) -> _Test:
        return _skipping(fn, self._reason)


class SkipIfNotGteCANNVersion:
    def __init__(self, base_version: str, module: str = "CANN") -> None:
        self.base_version, self.module = base_version, module

    def _reason(self) -> str | None:
        is_recent = npu.utils._is_gte_cann_version(self.base_version, self.module)
        return None if is_recent else f"It needs {self.module} {self.base_version}"

    def __call__(self, fn: _Test) -> _Test:
        return _skipping(fn, self._reason)


class SkipIfNoLapack:
    def __call__(self, fn: _Test) -> _Test:
        return _skipping(fn, lambda: None if torch._C.has_lapack else "This PyTorch has no LAPACK")


class SkipIfNotRegistered:
    """For tests of Caffe2's operators, which PyTorch no longer has."""

    def __call__(self, message: str) -> Callable[[_Test], _Test]:
        return unittest.skip(f"There is no Caffe2: {message}")


class Baseline:
    """Figures by name, kept in a JSON file."""

    def __init__(self, baselineFile: str) -> None:
        self._file = Path(baselineFile)
        self._figures: dict[str, Any] = json.loads(self._file.read_text()) if self._file.exists() else {}

    def get_baseline(self, resourceId: str) -> Any:
        return self._figures.get(resourceId)

    def set_baseline(self, resourceId: str, baseline: Any) -> None:
        self._figures[resourceId] = baseline

    def save_baseline(self) -> None:
        self._file.write_text(json.dumps(dict(self._figures)))


# A test case adds no timings to it, since this machine's say nothing of a card's.
PERF_TEST_ENABLE = os.environ.get("PERF_TEST_ENABLE", "").upper() in ("1", "ON", "TRUE", "Y", "YES")
PerfBaseline = Baseline(os.path.abspath(os.environ.get("PERF_BASELINE_FILE", "performance_baseline.json")))


@atexit.register
def dump_baseline() -> None:
    if PERF_TEST_ENABLE:
        PerfBaseline.save_baseline()
