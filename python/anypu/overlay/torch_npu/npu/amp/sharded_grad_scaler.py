import torch.distributed as dist
from torch.distributed.fsdp import sharded_grad_scaler


class ShardedGradScaler(sharded_grad_scaler.ShardedGradScaler):
    """PyTorch's sharded scaler with the vendor's arguments, which lack `device`."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        backoff_factor: float = 0.5,
        growth_factor: float = 2.0,
        growth_interval: int = 2000,
        enabled: bool = True,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            "npu", init_scale, backoff_factor, growth_factor, growth_interval, enabled, process_group
        )


vars(sharded_grad_scaler)["ShardedGradScaler"] = ShardedGradScaler
