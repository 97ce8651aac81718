"""Static kernels make a card faster and change no result. Here their folder is made, and stays empty."""

import os
from datetime import datetime
from pathlib import Path

__all__ = ["StaticKernelCompiler", "safe_resolve_output_dir", "uninstall_static_kernel"]


def safe_resolve_output_dir(build_dir: str | None) -> Path:
    """Makes a folder with a new name in `build_dir`, or else in the working directory."""
    given = Path(build_dir or "")
    if "\0" in str(given):
        raise ValueError("build_dir contains a null byte")
    if ".." in given.parts:
        raise ValueError("build_dir must not contain '..'")
    parent = given.absolute()
    if link := next((path for path in (parent, *parent.parents) if path.is_symlink()), None):
        raise ValueError(f"symlink detected in build_dir: {link}")
    folder = parent / f"{datetime.now():%Y%m%d%H%M%S%f}_{os.getpid()}_kernel_aot_optimization_build_outputs"
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise RuntimeError(f"failed to create output directory {folder}: {error}") from error
    return folder


class StaticKernelCompiler:
    def __init__(self, build_dir: str | None = None) -> None:
        self.result_root = safe_resolve_output_dir(build_dir)

    def __enter__(self) -> "StaticKernelCompiler":
        return self

    def __exit__(self, *_: object) -> None:
        """A card's tools would now compile the operators that ran."""


def uninstall_static_kernel() -> None:
    """Nothing was installed."""
