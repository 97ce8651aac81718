"""anypu's substitute for `fla_npu`, the AscendC kernels of linear attention."""
