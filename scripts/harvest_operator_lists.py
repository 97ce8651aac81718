"""Writes autocast.tsv and formats.tsv of data/chips/ascend from checkouts of the vendor's repositories.

python scripts/harvest_operator_lists.py PYTORCH OP_PLUGIN REVISION_OF_PYTORCH REVISION_OF_OP_PLUGIN
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "data" / "chips" / "ascend"
NOTICE = "# scripts/harvest_operator_lists.py writes this file.\n"

POLICIES = {
    "lower_precision_fp": "low-precision",
    "fp32": "float32",
    "fp32_set_opt_dtype": "float32-by-default",
    "promote": "widest",
}
AUTOCAST_HEAD = """# What autocast does to each operator. The others run in the dtypes that they are given.
#   low-precision       Its tensors are cast to autocast's dtype
#   float32             They are cast to float32
#   widest              They are cast to the widest among them
#   float32-by-default  Its `dtype` argument is float32 unless the call gives one
#   float32-norm        It becomes the overload of `norm` with a dtype, which is float32
#   refused             It raises
operator\tpolicy\tsource
"""
FORMATS_HEAD = """# What each operator does with a tensor in a private format. One that is not here takes it.
#   refuses   It raises
#   converts  An older kernel takes over, on the chips that have those. The others raise
#   keeps     The same, and the first result has the format of `self` or `input`
operator\tprivate_format\tsource
"""
# How an older kernel makes a result in the format of its main input.
KEEPING = re.compile(r"(apply_tensor|get_tensor_npu_format)\(\s*(self|output_tensor)\b")


def autocast_rows(pytorch: Path) -> Iterator[tuple[str, str]]:
    code = (pytorch / "torch_npu/csrc/aten/AutoCastOps.cpp").read_text()
    for arguments in re.findall(r"^\s*KERNEL_PRIVATEUSEONE\((.*)\)", code, re.MULTILINE):
        *name, policy = arguments.split(", ")
        yield ".".join(name), POLICIES[policy]
    for name in re.findall(r'ADD_NS\(norm\),\s*"(.*?)"', code):
        yield name, "float32-norm"
    for name in re.findall(r'"aten::(\w+)"\), TORCH_FN\(\(&\w+_banned', code):
        yield name, "refused"


def names_that_keep(op_plugin: Path) -> set[str]:
    """Those whose every older kernel that returns a new tensor gives it the input's format."""
    verdicts = defaultdict(list)
    for path in (op_plugin / "op_plugin/ops/aclops").glob("*.cpp"):
        if path.name.startswith("Quantize"):
            continue
        functions = r"^(?:at::Tensor|std::tuple<[^&\n]*>) (\w+)\((.*?)^}"
        for name, body in re.findall(functions, path.read_text(errors="replace"), re.MULTILINE | re.DOTALL):
            verdicts[name].append(
                bool(KEEPING.search(body)) and not re.search("ACL_FORMAT_(ND|NCHW)\\b", body)
            )
    return {name for name, keeps in verdicts.items() if all(keeps)}


def format_rows(op_plugin: Path) -> Iterator[tuple[str, str]]:
    listed = yaml.safe_load((op_plugin / "op_plugin/config/op_plugin_functions.yaml").read_text())
    keeping = names_that_keep(op_plugin)
    tables = "".join(table.read_text() for table in (ROOT / "data" / "vendor_ops").glob("*.tsv"))
    ours = set(re.findall(r"\t([\w.]+)\(", tables))

    def has(entry: dict[str, object], key: str) -> bool:
        return re.search("all_version|newest", str(entry.get(key))) is not None

    for group in ("official", "custom"):
        for entry in listed[group]:
            name = entry["func"].partition("(")[0]
            if not has(entry, "op_api") or has(entry, "internal_format_opapi"):
                continue
            keeps = name.partition(".")[0] in keeping and "(a!)" not in entry["func"]
            handling = "refuses" if not has(entry, "acl_op") else "keeps" if keeps else "converts"
            if group == "official":
                yield name, handling
            elif name in ours:
                yield f"npu::{name}", handling


def write(name: str, head: str, rows: Iterable[tuple[str, str]], source: str) -> None:
    lines = (f"{operator}\t{value}\t{source}\n" for operator, value in sorted(dict(rows).items()))
    (FOLDER / name).write_text(NOTICE + head + "".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pytorch", type=Path)
    parser.add_argument("op_plugin", type=Path)
    parser.add_argument("pytorch_revision")
    parser.add_argument("op_plugin_revision")
    given = parser.parse_args()
    source = f"Ascend/pytorch {given.pytorch_revision} AutoCastOps.cpp"
    write("autocast.tsv", AUTOCAST_HEAD, autocast_rows(given.pytorch), source)
    source = f"Ascend/op-plugin {given.op_plugin_revision}"
    write("formats.tsv", FORMATS_HEAD, format_rows(given.op_plugin), source)


if __name__ == "__main__":
    main()
