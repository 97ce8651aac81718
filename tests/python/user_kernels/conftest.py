from importlib.metadata import version

import pytest


class OtherTriton(pytest.Module):
    def collect(self):
        pytest.skip(f"this PyTorch requires triton {version('triton')}, and kernels need 3.7")


def pytest_pycollect_makemodule(module_path, parent):
    return None if version("triton").startswith("3.7.") else OtherTriton.from_parent(parent, path=module_path)
