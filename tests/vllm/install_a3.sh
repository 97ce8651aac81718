#!/usr/bin/env bash
# Builds vllm-ascend for the A3 series, since PyPI's wheel refuses any chip but an A2: install_a3.sh PYTHON FOLDER
# Its own kernels need the vendor's toolkit and are left out. pip's cache would not tell two series apart.
set -euo pipefail

version=$("$1" -c 'import importlib.metadata as m; print(m.version("vllm-ascend"))')
[ -d "$2/vllm_ascend-$version.dist-info" ] ||
  SOC_VERSION=ascend910_9391 COMPILE_CUSTOM_KERNELS=0 "$1" -m pip install --quiet --no-deps --upgrade \
    --no-cache-dir --no-build-isolation --no-binary vllm-ascend --target "$2" "vllm-ascend==$version"
