"""Loads a device, runs every case of a module on it, and writes down what each one raised."""

import importlib
import json
import os
import sys
import traceback
from pathlib import Path

from copying_device.load import load

import anypu
from portable.launch import case_names


def main(folder, module_name, device, *arguments):
    """`device` is a type, or "foreign-" and the name to give the foreign back end."""
    kind = device.removeprefix("foreign-")
    if kind != device:
        load(os.environ["FOREIGN_LIBRARY"], kind)
    elif kind == "npu":
        anypu.npu.enable(devices=3)

    module = importlib.import_module(module_name)
    module.set_up(kind, Path(folder), *arguments)
    outcomes = {}
    for name in case_names(module):
        try:
            getattr(module, name)(kind)
            outcomes[name] = None
        except BaseException:
            outcomes[name] = traceback.format_exc()
        Path(folder, f"outcomes-{os.getpid()}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
