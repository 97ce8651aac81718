"""PyTorch's environment report, with the device's lines in place of CUDA's."""

import torch
from torch.utils import collect_env

import anypu

from .. import version


def get_pretty_env_info() -> str:
    gpu_words = ("CUDA", "cuDNN", "GPU", "Nvidia", "HIP", "ROCM", "MIOpen")
    first, *others = collect_env.get_pretty_env_info().splitlines()
    module = torch.get_device_module("npu")
    return "\n".join(
        [
            first,
            f"Torch-npu version: {version.__version__} (anypu {anypu.__version__})",
            *(line for line in others if not any(word in line.partition(":")[0] for word in gpu_words)),
            "",
            "CANN:",
            f"version={version.cann} (the interface that anypu follows; no toolkit is installed)",
            *(f"npu:{index}: {module.get_device_name(index)}" for index in range(module.device_count())),
        ]
    )


if __name__ == "__main__":
    print(get_pretty_env_info())
