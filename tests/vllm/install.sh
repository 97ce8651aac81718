#!/usr/bin/env bash
# Makes vLLM's own environment, and changes no file of vLLM or its plug-in: install.sh [FOLDER]
set -euo pipefail
cd "$(dirname "$0")/../.."

folder=$(realpath -m "${1:-build/vllm}")
python=$folder/bin/python
vllm=0.35.0 torch=2.13.0 torchvision=0.28.0
install() { "$python" -m pip install --quiet --no-deps "$@"; }

# vLLM imports torchvision even for text. PyPI's build loads its operators only beside a CUDA build of PyTorch,
# and its import fails without the schemas of two of them. So they are declared, and raise if they are called.
install_torchvision() {
  install "torchvision==$torchvision"
  cat >>"$(echo "$folder"/lib/python*/site-packages/torchvision/extension.py)" <<'END'

if not _has_ops():
    for _name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{_name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
END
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
