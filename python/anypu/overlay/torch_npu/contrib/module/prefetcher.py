from collections.abc import Iterable
from typing import Any

import torch

from ... import npu


class Prefetcher:
    """Copies a loader's next input and target on a side stream. After the last, `next` gives two Nones."""

    next_input: Any
    next_target: Any

    def __init__(self, loader: Iterable[Any], stream: torch.Stream | None = None) -> None:
        self.loader = iter(loader)
        self.stream = npu.Stream() if stream is None else stream
        self.preload()

    def preload(self) -> None:
        batch = next(self.loader, None)
        with npu.stream(self.stream):
            moved = (None, None) if batch is None else [each.to("npu", non_blocking=True) for each in batch]
        self.next_input, self.next_target = moved

    def next(self) -> tuple[Any, Any]:
        user, batch = npu.current_stream(), (self.next_input, self.next_target)
        user.wait_stream(self.stream)
        if self.next_target is not None:
            # The vendor's leaves this out, and can overwrite a batch that is still in use.
            for tensor in filter(torch.is_tensor, batch):
                tensor.record_stream(user)
            self.preload()
        return batch
