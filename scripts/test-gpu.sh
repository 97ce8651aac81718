#!/usr/bin/env bash
# Builds against the PyTorch that $PYTHON has, without the network, and runs the suites on the GPU.
# It needs scikit-build-core, cmake and the test packages of requirements-dev.txt there too, and changes nothing there.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
venv=$PWD/build/gpu/venv
"$python" -m venv --clear --without-pip "$venv"
"$python" - "$venv" <<'END'
import site, sys, sysconfig
from pathlib import Path

folder = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": sys.argv[1]}))
lines = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
(folder / "outer.pth").write_text("".join(lines))
END
PATH=$venv/bin:$("$python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$PATH

python -m pip install --no-index --no-build-isolation --no-deps --ignore-installed -C build-dir=build/gpu/cmake .
export ANYPU_ON=cuda
anypu run true
python -m pytest "$@"
if [ $# -eq 0 ]; then
  cd tests/python && anypu run --chip generic python -m conformance.run --jobs 4
fi
