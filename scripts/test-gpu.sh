#!/usr/bin/env bash
# Runs the suites on the GPU, in parts that each end within 10 minutes and print each result as it comes.
#   test-gpu.sh [PART...]         the parts below; all of them by default
#   test-gpu.sh ARGUMENT...       builds, and gives the arguments to pytest
# It builds against the PyTorch that $PYTHON has, without the network, and changes nothing there. That Python needs
# scikit-build-core, cmake and the test packages of requirements-dev.txt, or $WHEELS must name a folder that has them.
# With $VENV it uses that installation, and builds nothing.
set -uo pipefail
cd "$(dirname "$0")/.."

parts=(build executor database ranks suites)
python=${PYTHON:-python3}
venv=${VENV:-$PWD/build/gpu/venv}
jobs=${JOBS:-$(nproc)}
seconds=${PART_SECONDS:-560}
logs=$PWD/build/gpu/logs
export PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 ANYPU_ON=cuda

# pytest prints what it has when it is interrupted.
until_deadline() {
  local left=$((deadline - $(date +%s)))
  ((left > 0)) || return 124
  timeout --signal INT --kill-after 20 "$left" "$@"
}

make_environment() {
  "$python" -m venv --clear --without-pip "$venv" || return
  "$python" - "$venv" <<'END'
import site, sys, sysconfig
from pathlib import Path

folder = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": sys.argv[1]}))
lines = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
(folder / "outer.pth").write_text("".join(lines))
END
}

part_build() {
  if [ -z "${VENV:-}" ]; then
    make_environment || return
    [ -z "${WHEELS:-}" ] || "$venv/bin/python" -m pip install --no-index --no-deps "$WHEELS"/*.whl || return
    until_deadline "$venv/bin/python" -m pip install --verbose --no-index --no-build-isolation --no-deps \
      --ignore-installed -C build-dir=build/gpu/cmake . || return
  fi
  anypu run python -c 'import torch; print("PyTorch", torch.__version__, "adds up to", torch.ones(2).npu().sum().item())'
}

# A process for each file, because an assertion in a kernel ends a process's use of the GPU.
test_file() {
  local log=$logs/${1//\//_}.log pytest=(python -m pytest -q --tb=short -p no:cacheprovider "$1")
  until_deadline "${pytest[@]}" >"$log" 2>&1
  case $? in
    0 | 5) echo "$1: $(tail -n 1 "$log")" ;;
    124 | 137) echo "$1: FAILED, out of time; see $log" && return 1 ;;
    *)
      # This tells a fault of the executor from one of this PyTorch's version.
      ANYPU_ON=cpu until_deadline "${pytest[@]}" >"$log.cpu" 2>&1
      printf '%s\n%s\n' "$1: FAILED; with --on cpu: $(tail -n 1 "$log.cpu")" "$(tail -n 60 "$log")"
      return 1
      ;;
  esac
}

test_files() {
  mkdir -p "$logs"
  export -f test_file until_deadline
  export logs deadline
  find tests/python -name 'test_*.py' | sort | grep -E "$@" | xargs -r -P "$jobs" -n 1 bash -c 'test_file "$1"' test_file
}

executor_files='^tests/python/(gpu|device)/'
rank_files='^tests/python/(distributed|portable|sharing|stress)/'
part_executor() { test_files "$executor_files"; }
part_ranks() { test_files "$rank_files"; }
part_suites() { test_files -v "$executor_files|$rank_files|^tests/python/conformance/"; }

part_database() {
  if ! python -c 'import expecttest' 2>/dev/null; then
    echo "PyTorch's operator database needs expecttest. Elsewhere, run: pip download --no-deps -d wheels expecttest"
    echo "Then bring that folder here, and run the part 'build' again with WHEELS=wheels."
    return 1
  fi
  local status=0
  test_files '^tests/python/conformance/' || status=1
  (cd tests/python && until_deadline anypu run --chip generic python -m conformance.run --jobs "$jobs" --samples 3) || status=1
  return $status
}

PATH=$venv/bin:$("$python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$PATH
if [ $# -gt 0 ] && ! declare -F "part_$1" >/dev/null; then
  deadline=$(($(date +%s) + seconds))
  part_build && exec python -m pytest "$@"
  exit
fi

[ $# -eq 0 ] || parts=("$@")
failed=()
for part in "${parts[@]}"; do
  if [ "$part" != build ] && [ ! -x "$venv/bin/anypu" ]; then
    echo "There is no $venv/bin/anypu. Run the part 'build' first."
    exit 1
  fi
  echo "== $part"
  deadline=$(($(date +%s) + seconds))
  "part_$part" || failed+=("$part")
done
[ ${#failed[@]} -eq 0 ] && echo "All passed: ${parts[*]}" || { echo "FAILED: ${failed[*]}" && exit 1; }
