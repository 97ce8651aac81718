#!/usr/bin/env bash
# Installs the Debian packages that development needs and this machine lacks.
set -euo pipefail

wanted=(g++ ccache libgtest-dev libgmock-dev openmpi-bin libopenmpi-dev iproute2)

if ! command -v apt-get >/dev/null; then
  echo "No apt-get here. For the tests, install the equivalents of: ${wanted[*]}" >&2
  exit 0
fi

missing=()
for package in "${wanted[@]}"; do
  dpkg-query -W -f='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
done
[ ${#missing[@]} -gt 0 ] || exit 0

as_root=()
if [ "$(id -u)" -ne 0 ]; then
  if ! sudo -n true 2>/dev/null; then
    echo "The tests need more packages: sudo apt-get install ${missing[*]}" >&2
    exit 0
  fi
  as_root=(sudo)
fi
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
