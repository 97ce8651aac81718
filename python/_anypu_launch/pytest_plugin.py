"""Adds `--npu=N`, `--npu-sanitize` and the `npu_ranks` marker. Unused, it changes nothing."""

import os
import sys
from collections.abc import Generator

import pytest

from . import ranks


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("anypu")
    group.addoption("--npu", metavar="N", help="switch on N npu devices before any conftest.py is imported")
    group.addoption("--npu-sanitize", action="store_true", help="fail the tests that have a stream race")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    given = early_config.known_args_namespace
    if given.npu is None and not given.npu_sanitize:
        return
    import anypu

    try:
        anypu.npu.enable(devices=given.npu, sanitize=given.npu_sanitize or None)
    except (ValueError, RuntimeError) as error:
        raise pytest.UsageError(f"--npu: {error}") from error


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "npu_ranks(n, timeout=300): run the test in n processes joined by hccl"
    )


def _races() -> tuple[int, str]:
    native = sys.modules.get("anypu._C")
    return native.npu.races() if native and native.npu.started() else (0, "")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    before, _ = _races()
    yield
    if item.config.option.npu is not None or item.config.option.npu_sanitize:
        _synchronize_all_devices()
    count, latest = _races()
    if count > before:
        pytest.fail(f"The test caught the error of a race and went on.\n{latest}", pytrace=False)


def _synchronize_all_devices() -> None:
    """Makes the errors of queued work this test's, and not the next one's."""
    import torch

    module = torch.get_device_module("npu")
    for index in range(module.device_count() if module.is_initialized() else 0):
        module.synchronize(index)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    marker = pyfuncitem.get_closest_marker("npu_ranks")
    if marker is None or ranks.RANK_VARIABLE in os.environ:
        return None
    ranks.run_test(pyfuncitem, *marker.args, **marker.kwargs)
    return True


def pytest_collection_finish(session: pytest.Session) -> None:
    if ranks.RANK_VARIABLE in os.environ:
        ranks.join_group()


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed and ranks.RANK_VARIABLE in os.environ:
        ranks.note_failure()
