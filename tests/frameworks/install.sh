#!/usr/bin/env bash
# Makes build/frameworks: an environment on top of .venv, since these frameworks pin older libraries.
set -euo pipefail
cd "$(dirname "$0")/../.."

packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

.venv/bin/python -m venv --without-pip build/frameworks
echo "import site; site.addsitedir(r'''$(packages .venv)''')" >"$(packages build/frameworks)/development.pth"
build/frameworks/bin/python -m pip install --quiet -r tests/frameworks/requirements.txt
build/frameworks/bin/python -m pip install --quiet --no-deps llamafactory==0.9.5 torchaudio==2.11.0
