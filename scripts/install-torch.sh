#!/usr/bin/env bash
# Installs a release of PyTorch, as a CPU build if one can be had: install-torch.sh PYTHON RELEASE [COMPANION...]
# PyPI's build for Linux brings gigabytes of CUDA libraries, of which anypu needs none.
set -euo pipefail

install=("$1" -m pip install --quiet "torch==$2" "${@:3}")
index=https://download.pytorch.org/whl/cpu

"${install[@]}" --no-deps --retries 1 --timeout 10 --index-url "$index" 2>/dev/null ||
  echo "Could not get PyTorch $2 from $index, so pip takes the build of its usual index." >&2
# PyTorch's own requirements come from the usual index in either case.
"${install[@]}"
