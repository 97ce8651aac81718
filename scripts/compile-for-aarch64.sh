#!/usr/bin/env bash
# Compiles the library with a cross compiler: compile-for-aarch64.sh JOBS [PATTERN]
# It takes this machine's commands and headers, and so links nothing. PATTERN selects layers by name.
set -euo pipefail
cd "$(dirname "$0")/.."

cmake -S . -B build/aarch64 -G Ninja -DANYPU_PCH=OFF -DCCACHE=OFF -DPython_EXECUTABLE="$(command -v python)" \
  --log-level=WARNING >/dev/null
cd build/aarch64
python -c '
import json, re, sys
for entry in json.load(open("compile_commands.json")):
    # That one is written from the linked library.
    if not entry["file"].endswith("entry_points.cpp") and re.search(sys.argv[1], entry["file"].rpartition("/")[2]):
        print("aarch64-linux-gnu-g++", entry["command"].partition(" ")[2], end="\0")' "${2:-.}" |
  xargs -0 -n 1 -P "$1" sh -c
