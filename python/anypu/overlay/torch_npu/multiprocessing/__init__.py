"""Passes npu tensors and events to other processes through `torch.multiprocessing`."""
