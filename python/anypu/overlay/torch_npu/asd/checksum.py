from .._numerics import matmul_checksum

_matmul_checksum = matmul_checksum
