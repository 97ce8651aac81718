#!/usr/bin/env bash
# Makes vLLM's own environment, and changes no file of vLLM or its plug-in: install.sh [FOLDER]
set -euo pipefail
cd "$(dirname "$0")/../.."

folder=$(realpath -m "${1:-build/vllm}")
python=$folder/bin/python
vllm=0.35.0 torch=2.13.0 torchvision=0.28.0
install() { "$python" -m pip install --quiet --no-compile --no-deps "$@"; }

# vLLM imports torchvision even for text, and PyPI's build of it imports only beside a CUDA build of PyTorch.
install_torchvision() {
  if [[ $("$python" -c 'import importlib.metadata as m; print(m.version("torch"))') != *+cpu ]]; then
    install "torchvision==$torchvision"
  elif ! install --retries 1 --timeout 10 --index-url https://download.pytorch.org/whl/cpu \
    "torchvision==$torchvision+cpu" 2>/dev/null; then
    echo "Could not get torchvision from PyTorch's index, so micromamba takes conda-forge's CPU build." >&2
    local series
    series=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
    micromamba create --quiet --yes --no-deps --prefix "$folder/conda" --override-channels --channel conda-forge \
      "torchvision=$torchvision=cpu_py${series/./}*"
    cp -r "$folder/conda/lib/python$series/site-packages/"torchvision* "$folder/lib/python$series/site-packages"
    rm -r "$folder/conda"
  fi
}

# PyPI's wheel needs NVIDIA's driver, so this builds the source without its compiled parts.
# Its optional Rust part would be built if cargo were on the PATH.
install_vllm() {
  VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$vllm PATH=$folder/bin:/usr/bin:/bin \
    install --no-build-isolation --no-binary vllm "vllm==$vllm"
}

has() { "$python" -m pip show --quiet "$1" 2>/dev/null; }

[ -x "$python" ] || .venv/bin/python -m venv "$folder"
has torch || bash scripts/install-torch.sh "$python" "$torch"
install -r tests/vllm/requirements.txt
has torchvision || install_torchvision
has vllm || install_vllm
install --no-build-isolation -C wheel.cmake=false -e .
