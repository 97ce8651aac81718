#!/usr/bin/env bash
# Makes build/frameworks: an environment of its own, since these frameworks pin older libraries.
set -euo pipefail
cd "$(dirname "$0")/../.."

.venv/bin/python -m venv build/frameworks
install() { build/frameworks/bin/python -m pip install --quiet --no-compile "$@"; }
install "$(grep '^torch==' requirements-dev.txt)" scikit-build-core pytest pytest-timeout -r tests/frameworks/requirements.txt
install --no-deps llamafactory==0.9.5 torchaudio==2.11.0
install --no-deps --no-build-isolation -C wheel.cmake=false -e .
# LlamaFactory imports torchaudio, whose native parts are optional and load only beside a CUDA build of PyTorch.
rm -f build/frameworks/lib/python*/site-packages/torchaudio/lib/*.so
