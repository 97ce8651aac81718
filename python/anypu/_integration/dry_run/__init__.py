"""What a dry run needs of Python. Importing it changes nothing."""

import atexit
import os

from anypu._native import C
from torch_npu.npu import _memory_tools

from ..patching import apply_patches
from . import kept_files, labels
from .checkpoints import CHECKPOINT_PATCHES
from .played import PLAYED_PATCHES


def start() -> None:
    kept_files.protect()
    labels.start()
    apply_patches(CHECKPOINT_PATCHES + (PLAYED_PATCHES if C.npu.played_ranks() else []))
    if C.npu.report_paths():
        atexit.register(_dump_snapshot)


def _dump_snapshot() -> None:
    if C.npu.started():
        stem, _ = os.path.splitext(os.fsdecode(C.npu.report_paths()[0]))
        with kept_files.allowed():
            _memory_tools.dump_snapshot(f"{stem}.rank{os.environ.get('RANK', 0)}.pickle")
