"""The options that the vendor adds to Inductor's, in the form of PyTorch's own modules of settings."""

import sys

from torch.utils._config_module import install_config_module

npu_backend = "default"

install_config_module(sys.modules[__name__])
