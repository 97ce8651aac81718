"""Counts optimizer steps, and ends the program after those that `--steps` asks for."""

import sys
import weakref
from types import TracebackType

import torch
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from anypu._native import C

# A program may have several optimizers, each of which steps once in an iteration.
_counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
_is_ending = False
_PEER_HAS_ENDED = "exited or left the group"


def count_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def steps_of(optimizer: Optimizer) -> int:
    return _counts.get(optimizer, 0)


@_disable_dynamo
def _before_step(optimizer: Optimizer, *_: object) -> None:
    if steps_of(optimizer) == C.npu.most_steps():
        _end()


@_disable_dynamo
def _after_step(optimizer: Optimizer, *_: object) -> None:
    global _is_ending
    _counts[optimizer] = steps_of(optimizer) + 1
    if _counts[optimizer] == C.npu.most_steps() and not _is_ending:
        _is_ending = True
        # The rest of this iteration still runs, with its other optimizers and its logging.
        torch.nn.modules.module.register_module_forward_pre_hook(_end)
        _excuse_missing_peers()


def _end(*_: object) -> None:
    sys.exit(0)


def _excuse_missing_peers() -> None:
    """A later stage of a pipeline begins its next iteration by waiting for one that has ended."""
    C.npu.excuse_failures_with(_PEER_HAS_ENDED)
    report = sys.excepthook

    def report_unless_peer_ended(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if _PEER_HAS_ENDED not in str(error):
            return report(kind, error, traceback)
        vars(sys).pop("last_value", None)
        _end()

    sys.excepthook = report_unless_peer_ended
