from typing import Any

import torch


def add_frozen(module: torch.nn.Module, name: str, *shape: int, wanted: bool = True, **options: Any) -> None:
    """Adds a parameter without a gradient, for a checkpoint to fill, or None."""
    module.register_parameter(
        name, torch.nn.Parameter(torch.empty(shape, **options), False) if wanted else None
    )
