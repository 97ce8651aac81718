"""The tables of operators and of their limits, and the tables of the docs that follow from them.

`anypu run python tests/python/fused/table.py` writes those tables.
"""

import csv
import re
from pathlib import Path

import torch_npu  # noqa: F401
from anypu._native import C

ROOT = Path(__file__).resolve().parents[3]
PAGE = ROOT / "docs" / "fused-operators.md"
LIMITS_PAGE = ROOT / "docs" / "fused-limits.md"


def read(pattern):
    """The rows of the tables in `data`, each with the stem of its file's name as its family."""
    rows = []
    for path in sorted((ROOT / "data").glob(pattern)):
        lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
        table = csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
        rows += [row | {"family": path.stem} for row in table]
    return rows


def qualified(schema):
    return schema if "::" in schema.partition("(")[0] else f"npu::{schema}"


# By the names of their overloads.
ROWS = {qualified(row["schema"]).partition("(")[0]: row for row in read("vendor_ops/*.tsv")}
LIMITS = read("chips/ascend/vendor_limits*.tsv")


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def line_for(overload):
    row = ROWS[overload.name]
    towards = quoted(re.findall(r"\w+", (overload.gradient or "").rpartition("->")[2]))
    cells = [
        quoted([overload.name.removeprefix("npu::")]),
        row["family"],
        towards,
        quoted(overload.written),
        "yes" if overload.can_be_split else "",
        ("only " if row["elsewhere"] else "") + row["chips"].replace(",", ", "),
    ]
    return f"| {' | '.join(cells)} |\n"


def page_with_the_table():
    overloads = {overload.name: overload for overload in C.vendor_ops.overloads()}
    table = "| Operator | Family | Gradients of | Changes | DTensor | Series |\n|---|---|---|---|---|---|\n"
    table += "".join(line_for(overloads[name]) for name in ROWS if not name.startswith("anypu::"))
    page, count = re.subn(r"(?m)^\| Operator \| Family .*\n(\|.*\n)*", lambda _: table, PAGE.read_text())
    assert count == 1
    return page


def page_with_the_limits():
    levels = {rule: level for rule, level, _ in C.npu.finding_rules()}
    table = "| Operators | Limit | Level | Series |\n|---|---|---|---|\n"
    for row in LIMITS:
        names = quoted(name.removesuffix(".default") for name in row["operator"].split())
        series = ", ".join((row["series"] or "All").split())
        table += f"| {names} | {row['limit']} | `{levels[row['rule']]}` | {series} |\n"
    page, count = re.subn(
        r"(?m)^\| Operators \| Limit .*\n(\|.*\n)*", lambda _: table, LIMITS_PAGE.read_text()
    )
    assert count == 1
    return page


if __name__ == "__main__":
    PAGE.write_text(page_with_the_table())
    LIMITS_PAGE.write_text(page_with_the_limits())
