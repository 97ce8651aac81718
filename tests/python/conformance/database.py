"""PyTorch's operator database. Import this before any other of PyTorch's databases."""

import importlib

from torch.testing._internal import common_cuda

from support import ON_GPU

# It lists bfloat16 for CUDA only where torch.cuda finds a recent GPU, and anypu hides the GPU.
if ON_GPU:
    vars(common_cuda).update(SM53OrLater=True, SM60OrLater=True, SM70OrLater=True, SM80OrLater=True)

common_methods_invocations = importlib.import_module("torch.testing._internal.common_methods_invocations")
op_db = common_methods_invocations.op_db
