"""The variables that switch the `npu` device on in a process and in its children."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import _anypu_launch._options as _options

PACKAGE = Path(__file__).resolve().parent.parent / "anypu"
OVERLAY = PACKAGE / "overlay"
TOOLKIT = PACKAGE / "_toolkit"


def switch_on_variables(options: Mapping[str, str], prefix: str = "") -> dict[str, str]:
    """Returns what to add to the environment. A bad option or variable raises ValueError."""
    settings = _options.Settings(dict(options), prefix)
    variables = {"ANYPU_DEVICES": str(settings.devices)}
    for option in _options.OPTIONS:
        if option.name in options:
            variables.setdefault(option.variable, options[option.name])
    if report := variables.get("ANYPU_REPORT", os.environ.get("ANYPU_REPORT", "").strip()):
        variables["ANYPU_REPORT"] = os.path.abspath(report)
    variables["PYTHONPATH"] = _with_first("PYTHONPATH", OVERLAY)
    variables["PATH"] = _with_first("PATH", TOOLKIT / "bin")
    variables["_ANYPU_PYTHON"] = sys.executable
    variables["ASCEND_HOME_PATH"] = os.environ.get("ASCEND_HOME_PATH") or str(TOOLKIT)
    if not settings.on_gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables


def _with_first(variable: str, folder: Path) -> str:
    existing = os.environ.get(variable)
    others = [entry for entry in existing.split(os.pathsep) if entry != str(folder)] if existing else []
    return os.pathsep.join([str(folder), *others])
