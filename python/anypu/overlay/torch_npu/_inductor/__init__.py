"""Programs import this to register the device with Inductor, which loading Inductor's compiler does."""

import torch._inductor.graph  # noqa: F401
