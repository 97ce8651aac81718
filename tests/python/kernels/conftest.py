from support import ON_GPU

# The interpreter cannot reach a GPU's memory, so there the device does not bring Triton-Ascend's modules.
collect_ignore_glob = ["test_*.py"] if ON_GPU else []
