def _register_atb_extensions() -> None:
    """The vendor's binds the operators of `torch.ops.atb` to `torch_npu`. Here they are bound already."""
