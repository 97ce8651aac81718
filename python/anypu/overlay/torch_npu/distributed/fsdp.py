"""The vendor's `fully_shard` is PyTorch's with a cache of buffers, which changes no result."""

from torch.distributed.fsdp import fully_shard

__all__ = ["fully_shard"]
