"""The releases of the vendor's package and toolkit that anypu follows."""

import torch

from anypu._native import C

# Frameworks compare it with PyTorch's, which the vendor's follows.
__version__ = torch.__version__.partition("+")[0]
# The toolkit whose interface anypu follows. None is installed.
cann = C.npu.chip().cann_version
