"""Switches the `npu` device on from code."""

import importlib
import os
from collections.abc import Iterable, Sequence

from ._faults import inject_fault

__all__ = ["CardWarning", "enable", "inject_fault", "is_enabled"]


class CardWarning(UserWarning):
    """A card refuses this call. It has run here, because no option says to raise."""


def enable(
    devices: int | str | None = None,
    *,
    memory: int | str | None = None,
    chip: str | None = None,
    on: str | None = None,
    sanitize: bool | None = None,
    shuffle: int | None = None,
    fail_on: str | Sequence[str] | None = None,
    strict: bool | None = None,
    allow: str | Sequence[str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    dry_run: bool | None = None,
) -> None:
    """Makes `npu` PyTorch's accelerator, and `torch_npu` importable, here and in child processes.

    An option that is left out comes from the variable `ANYPU_<NAME>`, or else takes its default.
    A second call does nothing, unless its options conflict with the first.

    Args:
        devices: From 1 to 32. The default is 1.
        memory: Each device's memory, in bytes or as text such as "16GiB". The default is the chip's.
        chip: "Ascend910B3" (the default), "A3", "generic" or another name that `anypu chips` lists.
        on: What the devices compute on: "cpu" (the default) or "cuda".
        sanitize: Raises on stream races.
        shuffle: Runs queued work late, in a legal order drawn from this seed.
        fail_on: Raises on findings of these levels: "refused", "differs", "slow" or "doubtful".
        strict: Raises on refusals, CPU fallbacks, documented limits and float64 casts.
        allow: What `fail_on`, `strict` and `sanitize` let pass, each as "RULE[:OPERATOR][@FILES]".
        baseline: An earlier JSON report, whose findings pass.
        report: The report's .html, .md, .sarif or .json file, or several.
        dry_run: Runs at full size without computing, and tells at exit whether the program fits.

    Raises:
        ValueError: An option or a variable is not valid.
        RuntimeError: CUDA has started, another out-of-tree back end is loaded, or there is no GPU to be `on`.
            Nothing has changed.
    """
    # The parameters are named as the options are, and a test keeps the two lists equal.
    given = {name.replace("_", "-"): value for name, value in dict(locals()).items()}
    options = {name: text for name, value in given.items() if (text := _as_text(value)) is not None}
    from _anypu_launch.environment import switch_on_variables
    from _anypu_launch.inherit import join_run

    from .._native import C

    variables = switch_on_variables(options)
    C.npu.enable(options)
    os.environ.update(variables)
    # Children join the report that this process has just begun.
    join_run()
    importlib.import_module("torch_npu")


def _as_text(value: object) -> str | None:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(map(os.fspath, value)) or None
    return None if value is None else str(value)


def is_enabled() -> bool:
    """Whether this process has the device switched on."""
    from .._native import C

    return C.npu.is_enabled()
