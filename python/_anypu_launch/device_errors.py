"""For the pytest plug-in: makes the errors of queued work those of the test that queued it."""

import warnings
from typing import Any

SWALLOWED = "A failure of the device was caught outside the test"
# Where `pytest.raises` and `assertRaises` catch what a test expects.
_EXPECTING = ("_pytest.", "unittest.", "torch.testing.")
# A GPU that has failed raises for ever.
_MOST_ERRORS = 100
_raised: list[BaseException] = []


def watch() -> None:
    """Notes each failure as it is raised, since only its traceback tells who has caught it."""
    from anypu._native import C

    def initialize(error: RuntimeError, *arguments: Any) -> None:
        RuntimeError.__init__(error, *arguments)
        _raised.append(error)

    C.npu.DeviceFailure.__init__ = initialize


def _was_swallowed(error: BaseException) -> bool:
    # Recovery code is meant to catch the faults that a test injects.
    if error.__traceback__ is None or "inject_fault" in str(error):
        return False
    catcher = error.__traceback__.tb_frame.f_globals
    # pytest leaves this name in the modules whose assertions it rewrites: tests and conftest.py.
    return "@pytest_ar" not in catcher and not catcher.get("__name__", "").startswith(_EXPECTING)


def warn_of_swallowed_failures() -> None:
    for error in filter(_was_swallowed, _raised):
        assert error.__traceback__ is not None
        place = f"{error.__traceback__.tb_frame.f_code.co_filename}:{error.__traceback__.tb_lineno}"
        warnings.warn(
            f"{SWALLOWED}, near {place}, and the test went on.\n{error}", RuntimeWarning, stacklevel=1
        )


def take_queued_errors() -> list[RuntimeError]:
    """Waits for every device, and leaves no error behind for the next test."""
    import torch

    module, errors = torch.get_device_module("npu"), list[RuntimeError]()
    for index in range(module.device_count() if module.is_initialized() else 0):
        for _ in range(_MOST_ERRORS):
            try:
                module.synchronize(index)
                break
            except RuntimeError as error:
                errors.append(error)
    _raised.clear()
    return errors
