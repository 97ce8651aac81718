"""Adds the `--npu` options and the `npu_ranks` and `npu_expect` markers. Unused, it changes nothing."""

import argparse
import os
import sys
from collections.abc import Generator

import pytest

from . import device_errors, rank_server, ranks


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("anypu")
    group.addoption("--npu", metavar="N", help="switch on N npu devices before any conftest.py is imported")
    group.addoption("--npu-sanitize", action="store_true", help="fail the tests that have a stream race")
    group.addoption("--npu-dry-run", action="store_true", help="run the tests at full size without computing")
    group.addoption(
        "--npu-fail-on",
        metavar="LEVEL[,LEVEL]",
        action="append",
        help="raise on findings of these levels: refused, differs, slow, doubtful",
    )
    group.addoption(
        "--npu-expect",
        metavar="OPERATOR",
        action="append",
        help="fail the run unless a test called this operator or collective on the device, or `any`",
    )


def _is_asked(options: argparse.Namespace) -> bool:
    others = [options.npu_sanitize, options.npu_dry_run, options.npu_fail_on, options.npu_expect]
    return options.npu is not None or any(others)


def _count_calls(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("anypu-calls"):
        from .pytest_calls import CallsPlugin

        config.pluginmanager.register(CallsPlugin(config, config.option.npu_expect or []), "anypu-calls")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    given = early_config.known_args_namespace
    if not _is_asked(given):
        return
    import anypu

    try:
        levels = None if given.npu_fail_on is None else ",".join(given.npu_fail_on)
        anypu.npu.enable(
            devices=given.npu,
            sanitize=given.npu_sanitize or None,
            fail_on=levels,
            dry_run=given.npu_dry_run or None,
        )
    except (ValueError, RuntimeError) as error:
        raise pytest.UsageError(f"--npu: {error}") from error
    device_errors.watch()
    rank_server.note_threads(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "npu_ranks(n, timeout=300): run the test in n processes joined by hccl"
    )
    if _is_asked(config.option):
        config.addinivalue_line("filterwarnings", f"error:{device_errors.SWALLOWED}")
    config.addinivalue_line(
        "markers", "npu_expect(*operators): fail the test unless it calls these on the npu device"
    )
    _count_calls_if_switched_on(config)


def _count_calls_if_switched_on(config: pytest.Config) -> None:
    """By an option, by `anypu run` or by a conftest.py."""
    if os.environ.get("_ANYPU_PYTHON") and os.environ.get("ANYPU_DEVICES"):
        _count_calls(config)


def pytest_collection_finish(session: pytest.Session) -> None:
    _count_calls_if_switched_on(session.config)
    # Ranks have the device in any case.
    if any(item.get_closest_marker("npu_ranks") for item in session.items):
        _count_calls(session.config)


def _races() -> tuple[int, str]:
    native = sys.modules.get("anypu._C")
    return native.npu.races() if native and native.npu.started() else (0, "")


def _owning_queued_errors(item: pytest.Item, phase: str) -> Generator[None, None, None]:
    """The errors of the work that a phase queues are that phase's, however it ends."""
    if not _is_asked(item.config.option):
        yield
        return
    try:
        yield
        device_errors.warn_of_swallowed_failures()
    except pytest.skip.Exception:
        _raise_queued_error()
        raise
    except (Exception, pytest.fail.Exception):
        for error in device_errors.take_queued_errors():
            item.add_report_section(phase, "error of the device", str(error))
        raise
    _raise_queued_error()


def _raise_queued_error() -> None:
    if errors := device_errors.take_queued_errors():
        raise errors[0]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    yield from _owning_queued_errors(item, "setup")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    before, _ = _races()
    yield from _owning_queued_errors(item, "call")
    count, latest = _races()
    if count > before:
        pytest.fail(f"The test caught the error of a race and went on.\n{latest}", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    yield from _owning_queued_errors(item, "teardown")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    marker = pyfuncitem.get_closest_marker("npu_ranks")
    if marker is None or ranks.RANK_VARIABLE in os.environ:
        return None
    ranks.run_test(pyfuncitem, *marker.args, **marker.kwargs)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> bool | None:
    if ranks.SERVER_VARIABLE not in os.environ:
        return None
    rank_server.serve(session)
    return True


def pytest_unconfigure() -> None:
    ranks.close_all()


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed and ranks.RANK_VARIABLE in os.environ:
        rank_server.note_failure()
