"""Keeps the lines of `--prefix-output` whole. torchrun puts the prefix before each piece that it reads."""

import contextlib
import io
import re
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

PREFIX_TEMPLATE = "[rank ${rank}] "
_PREFIX = re.compile(r"\[rank \d+\] ")


class _Joiner(io.TextIOBase):
    """Holds each rank's pieces back until its line ends."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._unfinished: dict[str, list[str]] = {}
        self._lock = threading.Lock()

    def write(self, text: str) -> int:
        with self._lock:
            if prefix := _PREFIX.match(text):
                self._unfinished.setdefault(prefix[0], []).append(text[prefix.end() :])
                if text.endswith("\n"):
                    self._stream.write(prefix[0] + "".join(self._unfinished.pop(prefix[0])))
            else:
                self._stream.write(text)
            self._stream.flush()
        return len(text)

    def close(self) -> None:
        for prefix in sorted(self._unfinished):
            self.write(prefix + "\n")


@contextlib.contextmanager
def whole_lines() -> Iterator[None]:
    with (
        _Joiner(sys.stdout) as output,
        _Joiner(sys.stderr) as errors,
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
    ):
        yield
