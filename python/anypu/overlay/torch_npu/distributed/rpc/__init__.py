"""`torch.distributed.rpc` with npu tensors."""
