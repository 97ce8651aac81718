"""Writes the folder of the installed release."""

import json
from pathlib import Path

import torch

import anypu

from . import interface, stored


def main():
    folder = Path(__file__).with_name(anypu.__version__)
    folder.mkdir()
    lists = {
        "python": [f"{name}\t{json.dumps(value)}" for name, value in interface.python_names().items()],
        "operators": interface.operator_schemas(),
        "headers": interface.header_declarations(),
        "options": interface.options() + interface.variables(),
    }
    for name, lines in lists.items():
        (folder / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
    with stored.internal_formats():
        torch.save(stored.make_checkpoint(), folder / "checkpoint.pt")
        values = stored.values_of(torch.load(folder / "checkpoint.pt"))
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in values.items()]
    (folder / "values.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    stored.write_report(folder / "report.json")


if __name__ == "__main__":
    main()
