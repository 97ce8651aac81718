"""Prints the facts about the installed PyTorch that the build needs, as a CMake list."""

from pathlib import Path

import torch

root = Path(torch.__file__).parent
print(root, torch.__version__, int(torch.compiled_with_cxx11_abi()), sep=";", end="")
