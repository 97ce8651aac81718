"""What test suites for the device are written with. Importing it points PyTorch's device tests at npu."""

import os
from types import ModuleType

from anypu._integration.hooks import when_imported

__all__: list[str] = []


def _run_cuda_tests_on_npu(device_tests: ModuleType) -> None:
    vars(device_tests)["onlyCUDA"] = device_tests.onlyPRIVATEUSE1


os.environ["PYTORCH_TESTING_DEVICE_FOR_CUSTOM"] = "privateuse1"
os.environ["PYTORCH_TESTING_DEVICE_EXCEPT_FOR"] = "cuda,cpu"
when_imported("torch.testing._internal.common_device_type", _run_cuda_tests_on_npu)
