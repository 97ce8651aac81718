"""`anypu run` with --expect or --dry-run: waits for the command, and then tells what its processes did."""

import contextlib
import os
import resource
import signal
import sys

import _anypu_launch._options as _options

from . import dry_run
from .tally import new_tally

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


def run_watched(
    program: list[str], environment: dict[str, str], expectations: list[str], is_dry: bool
) -> int:
    """Returns the command's status, or 1 if it succeeded without a call that was expected."""
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(new_tally(environment)) if expectations else None
        folder = stack.enter_context(dry_run.new_fits_folder(environment)) if is_dry else None
        status = _wait_for(program, environment)
        tally = path and _options.Tally(path)
        if folder:
            dry_run.print_table(folder, status)
    if status < 0:
        _end_by_signal(-status)
    if status != 0 or not tally:
        return status
    unmet = tally.unmet(expectations)
    print(f"anypu: {unmet or tally.summary()}", file=sys.stderr)
    return 1 if unmet else 0


def _wait_for(program: list[str], environment: dict[str, str]) -> int:
    # Where it is ignored, a child's end is not signalled.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    awaited = _PASSED_ON | {signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = os.posix_spawn(program[0], program, environment, setsigmask=mask)
    while True:
        received = signal.sigwaitinfo(awaited)
        # What the kernel sends, such as a terminal's Ctrl-C, has reached the command too.
        if received.si_signo in _PASSED_ON and received.si_code <= 0:
            os.kill(child, received.si_signo)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)


def _end_by_signal(number: int) -> None:
    # This process's core dump would replace the command's.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    os.kill(os.getpid(), number)
