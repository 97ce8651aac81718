"""Adds `--npu=N` to pytest. Without that option it imports nothing and changes nothing."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("anypu")
    group.addoption("--npu", metavar="N", help="switch on N npu devices before any conftest.py is imported")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    devices = early_config.known_args_namespace.npu
    if devices is None:
        return
    import anypu

    try:
        anypu.npu.enable(devices=devices)
    except (ValueError, RuntimeError) as error:
        raise pytest.UsageError(f"--npu: {error}") from error
