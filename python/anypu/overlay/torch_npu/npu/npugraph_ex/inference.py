from collections.abc import Callable
from typing import Any

import torch

from anypu._integration.substitutes import absent

__all__ = ["cache_compile", "readable_cache"]

readable_cache = absent("npugraph_ex.inference.readable_cache", "no code is generated, and so none is cached")


def cache_compile(
    func: Callable[..., Any],
    *,
    dynamic: bool = True,
    cache_dir: str | None = None,
    global_rank: int | None = None,
    tp_rank: int | None = None,
    pp_rank: int | None = None,
    **kwargs: Any,
) -> Callable[..., Any]:
    """Compiles in every process and writes no cache, so the folder and the ranks have no effect."""
    return torch.compile(
        func, backend="npugraph_ex", fullgraph=True, dynamic=dynamic, options=kwargs.get("options")
    )
