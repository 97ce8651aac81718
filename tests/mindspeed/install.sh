#!/usr/bin/env bash
# Makes build/mindspeed, with the PyTorch that MindSpeed accepts and an anypu that is built for it.
set -euo pipefail
cd "$(dirname "$0")/../.."

folder=$PWD/build/mindspeed
python=$folder/bin/python
install() { "$python" -m pip install --quiet "$@"; }

[ -x "$python" ] || .venv/bin/python -m venv "$folder"
"$python" -m pip show --quiet torchvision 2>/dev/null || bash scripts/install-torch.sh "$python" 2.7.1 torchvision==0.22.1
install -r tests/mindspeed/requirements.txt
PATH=$folder/bin:$PATH install --no-deps --no-build-isolation -C "build-dir=$folder/build" .
