#!/usr/bin/env bash
# Runs a target of the Makefile with each release of PyTorch: test-versions.sh PYTHON TARGET RELEASE...
# Each gets a copy of the sources under build/versions, since a build installs itself beside its sources.
set -uo pipefail
cd "$(dirname "$0")/.."

python=$1 target=$2
shift 2
# conda-forge's OpenMP spins for 200 ms after each loop, on the cores that the other test workers need.
export KMP_BLOCKTIME=0

# What the copy's git ignores stays, so the next run builds only what changed.
copy_sources() {
  git init --quiet "$1" && git -C "$1" clean --force -d --quiet &&
    git ls-files -z --cached --others --exclude-standard | tar --null -T - -c | tar -x -C "$1" &&
    sed -i "s/^torch==.*/torch==$2/" "$1/requirements-dev.txt"
}

# A CUDA build of PyTorch brings the Triton that it needs.
keep_own_triton() {
  if "$1/.venv/bin/python" -m pip show --quiet triton 2>/dev/null; then sed -i '/^triton==/d' "$1/requirements-dev.txt"; fi
  touch -r requirements-dev.txt "$1/requirements-dev.txt"
}

# conda-forge's Inductor looks for its headers under CONDA_PREFIX.
results=()
for release in "$@"; do
  copy=build/versions/$release
  if copy_sources "$copy" "$release" && bash scripts/make-environment.sh "$python" "$copy/.venv" "$release" &&
    keep_own_triton "$copy" && CONDA_PREFIX=$PWD/$copy/.venv make -C "$copy" "$target" UNITY=LAYERS 2>&1 | tee "$copy.log"; then
    results+=("PyTorch $release: passed")
  else
    results+=("PyTorch $release: FAILED")
  fi
done
printf '%s\n' "${results[@]}"
[[ ${results[*]} != *FAILED* ]]
