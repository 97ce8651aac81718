"""Turns each table FAMILY.tsv into FAMILY/schemas.h, and data/dtypes.tsv into framework/dtypes.inc.

Each row of the first becomes a struct with one member for each argument: `npu_rms_norm` gives `NpuRmsNorm`.
Usage: generate_vendor_ops.py DTYPES FOLDER TABLE...
"""

import csv
import json
import re
import sys
from pathlib import Path

Row = dict[str, str]

# From a type in a schema to the member's type and the function of framework/arguments.h that reads it.
MEMBERS = {
    r"Tensor\??": ("const Tensor&", "tensor"),
    r"Tensor\[\]\??": ("std::vector<Tensor>", "tensors"),
    r"int|ScalarType": ("int64_t", "integer"),
    r"(int|ScalarType)\?": ("std::optional<int64_t>", "optional_integer"),
    r"int\[\]\??": ("std::vector<int64_t>", "integers"),
    r"SymInt": ("c10::SymInt", "symbol"),
    r"SymInt\[\]\??": ("std::vector<c10::SymInt>", "symbols"),
    r"float|Scalar": ("double", "real"),
    r"(float|Scalar)\?": ("std::optional<double>", "optional_real"),
    r"bool": ("bool", "flag"),
    r"bool\?": ("std::optional<bool>", "optional_flag"),
    r"str": ("std::string_view", "text"),
    r"str\?": ("std::optional<std::string_view>", "optional_text"),
    r".*": ("const c10::IValue&", "value"),
}


def read_table(path: str) -> list[Row]:
    lines = [line for line in Path(path).read_text().splitlines() if not line.startswith("#")]
    return list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))


def name_of(row: Row) -> str:
    return row["schema"].partition("(")[0]


def struct_name(row: Row) -> str:
    """A leading underscore becomes `Private` and a trailing one `InPlace`, so that no two names meet."""
    name = re.sub(r"_(?=\.|$)", "_in_place", re.sub(r"(^|::)_", r"\1private_", name_of(row)))
    return "".join(word[0].upper() + word[1:] for word in re.findall(r"[^\W_]+", name))


def arguments_of(row: Row) -> list[tuple[str, str]]:
    """The type and the name of each, without alias marks, list lengths and defaults."""
    inside = row["schema"].rpartition("->")[0].partition("(")[2]
    plain = re.sub(r"""=\s*(\[.*?\]|".*?"|'.*?'|[^,)]*)|\(\w!?\)|(?<=\[)\d+""", "", inside)
    return re.findall(r"([\w\[\]?]+) +(\w+)", plain)


def out_form(row: Row, rows: list[Row]) -> Row | None:
    """The overload that takes the same arguments, and then the tensors for the results."""
    given = arguments_of(row)
    name = name_of(row) + ("_out" if "." in name_of(row) else ".out")
    forms = (other for other in rows if name_of(other) == name)
    return next((form for form in forms if arguments_of(form)[: len(given)] == given), None)


def struct_for(row: Row, rows: list[Row]) -> str:
    name = struct_name(row)
    columns = [
        json.dumps(row[key])
        for key in ("schema", "roles", "old_names", "chips", "elsewhere", "beyond_limits")
    ]
    if form := out_form(row, rows):
        columns.append(f"&{struct_name(form)}::kSchema")
    lines = [f"struct {name} {{", f"  static constexpr Schema kSchema{{{', '.join(columns)}}};"]
    lines += [f"  explicit {name}(const Call& call) : call(call) {{}}", "  const Call& call;"]
    for index, (kind, argument) in enumerate(arguments_of(row)):
        member, reader = next(MEMBERS[pattern] for pattern in MEMBERS if re.fullmatch(pattern, kind))
        lines.append(f"  {member} {argument} = read::{reader}(call, {index});")
    return "\n".join([*lines, "};"])


def header_for(rows: list[Row]) -> str:
    # An overload with `out` comes before the operator that refers to it.
    structs = [struct_for(row, rows) for row in sorted(rows, key=name_of, reverse=True)]
    opening = ["#pragma once", '#include "vendor_ops/framework/operator.h"', "namespace anypu::vendor_ops {"]
    return "\n\n".join([*opening, *structs, "}\n"])


def dtype_rows(rows: list[Row]) -> str:
    def scalar_type(name: str) -> str:
        return "at::ScalarType::" + ("Undefined" if name == "-" else name)

    line = '{{"{name}", {code}, {bits}, {0}, {1}}},\n'
    return "".join(line.format(scalar_type(r["torch"]), scalar_type(r["packed_in"]), **r) for r in rows)


def write_if_changed(path: Path, text: str) -> None:
    """An unchanged header keeps its time, so a new row compiles one family again and not all."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def main(dtypes: str, folder: str, *tables: str) -> None:
    for table in tables:
        write_if_changed(Path(folder, Path(table).stem, "schemas.h"), header_for(read_table(table)))
    write_if_changed(Path(folder, "framework", "dtypes.inc"), dtype_rows(read_table(dtypes)))


if __name__ == "__main__":
    main(*sys.argv[1:])
