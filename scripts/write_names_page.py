"""Writes docs/names.md. Run it as `anypu run python scripts/write_names_page.py`.

With --check it writes nothing. Either way it fails if a name is in a state that no row explains.
"""

import collections
import csv
import enum
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch_npu
from torch_npu.utils import exposed_api

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "names.md"
MOST_MISSING = 40
STATUSES = ("works", "other parameters", "hint", "unsupported", "absent")
# Their `__all__` has further names, which the vendor has and does not list.
PACKAGES = ("", ".npu", ".npu.amp", ".optim", ".profiler", ".utils")
# PyTorch and unittest call these.
CALLED_THROUGH_THE_CLASS = ("forward", "backward", "run", "setUp", "setUpClass")
ABSENT = object()

HEAD = """# The names of `torch_npu`

`scripts/write_names_page.py` writes this page from [the vendor's own list](../data/names/README.md),
which counts each method and each path to a name.
Nothing was run on a card.
[The interface's page](torch-npu.md) says where they differ from the vendor's.

| Status | Means | Names |
|---|---|---|
| works | It takes the vendor's calls, and a test uses it | {works} |
| other parameters | The same, except for some calls | {other parameters} |
| hint | It is accepted, checked and stored, and changes no result. A test uses it | {hint} |
| unsupported | It raises `ERR00007` and says why | {unsupported} |
| absent | It does not exist, so that `hasattr` tells the truth | {absent} |
| All | | {all} |
"""


def read_rows(*paths: Path) -> list[dict[str, str]]:
    tables = (path.read_text().splitlines() for path in paths)
    return [row for lines in tables for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)]


@functools.cache
def resolve(name: str) -> Any:
    """A module comes before an attribute of its name, as in `from torch_npu.npu.mstx import mstx`."""
    parent, _, last = name.rpartition(".")
    if not parent:
        return importlib.import_module(name)
    owners = [resolve(parent)]
    if not name.startswith("torch.ops."):
        try:
            owners.append(importlib.import_module(parent))
            if not hasattr(owners[-1], last):
                return importlib.import_module(name)
        except ImportError:
            pass
    return next(
        (getattr(each, last) for each in owners if each is not ABSENT and hasattr(each, last)), ABSENT
    )


@dataclass(frozen=True)
class TestFile:
    attributes: set[tuple[str, str]]
    imported: set[str]

    @classmethod
    def read(cls, path: Path) -> "TestFile":
        """By its text, since tests also hand code to other processes."""
        text = re.sub(r"(?m)(^|  )# .*", "", path.read_text())
        imports = re.findall(r"from torch[._]npu[\w.]* import (\([^)]*\)|.*)", text)
        names = [
            name
            for name in re.findall(r"\w+", " ".join(imports))
            if len(re.findall(rf"\b{name}\b", text)) > 1
        ]
        return cls(set(re.findall(r"(\w*)\.(?=(\w+))", text)), set(names))


class Names:
    def __init__(self) -> None:
        self.listed = {row["name"]: row["parameters"] for row in read_rows(ROOT / "data/names/vendor.tsv")}
        self.notes = {
            name if name.startswith("torch.") else f"torch_npu.{name}": (row["status"], row["note"])
            for row in read_rows(ROOT / "data/names/notes.tsv")
            for name in row["names"].split()
        }
        absent_rows = read_rows(*sorted(ROOT.glob("data/absent_ops/*.tsv")))
        self.absent_operators = {
            name: row["reason"] for row in absent_rows for name in row["operator"].split()
        }
        tables = "".join(path.read_text() for path in ROOT.glob("data/vendor_ops/*.tsv"))
        self.operators = set(torch_npu._operators.names())
        # The tests run samples of every operator that has a contract.
        self.sampled = {name for name in self.operators if re.search(rf"\t{name}[.(]", tables)}
        self.tests = [
            TestFile.read(path) for path in ROOT.glob("tests/**/*.py") if "data" not in path.parts[-3:-1]
        ]
        exported = {
            f"torch_npu{each}.{name}" for each in PACKAGES for name in resolve(f"torch_npu{each}").__all__
        }
        self.further = sorted(
            name
            for name in {*exported, *self.notes} - self.listed.keys()
            if name.removeprefix("torch_npu.") not in self.sampled
            and (name in self.notes or not inspect.ismodule(resolve(name)))
        )
        self._by_last = collections.defaultdict(list)
        for name in [*self.listed, *self.further]:
            self._by_last[name.rpartition(".")[2]].append(name)

    def paths_to(self, name: str) -> list[str]:
        same = [each for each in self._by_last[name.rpartition(".")[2]] if resolve(each) is resolve(name)]
        return [name] if resolve(name) is ABSENT else [name, *same]

    def class_of(self, name: str) -> str | None:
        parent = name.rpartition(".")[0]
        return parent if parent in self.listed and not inspect.ismodule(resolve(parent)) else None

    def note_of(self, name: str) -> tuple[str, str] | None:
        owner = self.class_of(name)
        own = (self.notes[each] for each in ([name] if owner else self.paths_to(name)) if each in self.notes)
        inherited = self.note_of(owner) if owner else None
        return next(own, inherited if inherited and inherited[0] in STATUSES[2:] else None)

    def tests_of(self, name: str) -> list[TestFile]:
        last = name.rpartition(".")[2]
        if owner := self.class_of(name):
            if last in CALLED_THROUGH_THE_CLASS:
                return self.tests_of(owner)
            return [test for test in self.tests_of(owner) if any(last == each for _, each in test.attributes)]
        spellings = {tuple(path.split(".")[-2:]) for path in self.paths_to(name)}
        spellings |= {("npu", last)} if last in self.operators else set()
        return [test for test in self.tests if last in test.imported or spellings & test.attributes]

    def takes_the_vendors_calls(self, name: str) -> bool:
        """The shortest call, the longest by position, and the longest by keyword."""
        before, _, after = self.listed.get(name, "*").partition("*")
        positional, keywords = (re.findall(r"\w+=?", part) for part in (before, after))
        try:
            signature = inspect.signature(resolve(name))
        except (TypeError, ValueError):
            return True
        if isinstance(resolve(name), enum.EnumMeta):
            return True
        if after[:1] != "," and "*" in self.listed.get(name, "*"):
            return True
        receiver = [None] if self.class_of(name) and positional[:1] in (["self"], ["ctx"]) else []
        positional = positional[len(receiver) :]
        keywords = [each for each in keywords if each != "kwargs"]
        calls = [
            (
                [each for each in positional if each[-1] != "="],
                [each for each in keywords if each[-1] != "="],
            ),
            (positional, keywords),
            ([], positional + keywords),
        ]
        try:
            for in_order, by_name in calls:
                signature.bind(*receiver, *in_order, **{each.rstrip("="): None for each in by_name})
        except TypeError:
            return False
        return True

    def state_of(self, name: str) -> tuple[str, str]:
        """Its status and note. Any other status than the five is a problem."""
        operator = re.sub(r"^torch(_npu|\.ops\.npu)\.", "", name)
        status, note = self.note_of(name) or ("works", "")
        if resolve(name) is ABSENT:
            if reason := self.absent_operators.get(operator) or self.absent_operators.get(f"npu::{operator}"):
                return "absent", reason
            return (status, note) if status == "absent" else ("absent without a reason", "")
        if status == "absent":
            return "present, though said to be absent", ""
        if operator in self.sampled:
            return status, note
        if status == "unsupported":
            return (status, note) if refuses(resolve(name)) else ("not refused", "")
        if self.takes_the_vendors_calls(name) == (status == "other parameters"):
            return "not as said about its parameters", ""
        return (status, note) if self.tests_of(name) else ("unused by any test", "")


def refuses(function: Any) -> bool:
    try:
        function()
    except RuntimeError as error:
        return bool(re.search(r"(?s)not supported by anypu: .*ERR00007", str(error)))
    except TypeError:
        pass
    return False


def table(names: Names, states: dict[str, tuple[str, str]]) -> Iterator[str]:
    rows = collections.defaultdict(list)
    for name, (status, note) in states.items():
        owner = names.class_of(name) or name
        module = "torch.ops.npu" if name.startswith("torch.ops.") else owner.rpartition(".")[0]
        rows[module, status, note].append(f"`{name.removeprefix(module + '.')}`")
    yield "| In | Status | Names | Notes |\n|---|---|---|---|"
    for (module, status, note), members in sorted(rows.items()):
        yield f"| `{module}` | {status} | {', '.join(members)} | {note} |"


def operator_section(names: Names) -> Iterator[str]:
    public = exposed_api._EXPOSED.split()
    yield (
        f"\n## Operators\n\nThe vendor marks {len(public)} operators as public, and anypu has "
        f"{len(exposed_api.public_npu_functions)} of them.\n"
        "[The operators' page](fused-operators.md) lists all that it has. "
        "These are absent, whether public or not.\n\n| Operators | Why |\n|---|---|"
    )
    by_reason = collections.defaultdict(list)
    for operator, reason in sorted(names.absent_operators.items()):
        by_reason[reason].append(f"`{operator}`")
    yield from (f"| {', '.join(operators)} | {reason} |" for reason, operators in by_reason.items())


def main() -> int:
    names = Names()
    listed = {name: names.state_of(name) for name in names.listed}
    further = {name: names.state_of(name) for name in names.further}
    counts = collections.Counter(status for status, _ in listed.values())
    missing = {name: state for name, state in listed.items() if state[0] in ("absent", "unsupported")}
    lines = [
        HEAD.format_map({status: counts[status] for status in STATUSES} | {"all": len(listed)}),
        "## What is absent or unsupported\n",
        *table(names, missing),
        "\n## The rest of the vendor's list\n",
        *table(names, {name: state for name, state in listed.items() if name not in missing}),
        "\n## Names that the vendor has and does not list\n",
        *table(names, further),
        *operator_section(names),
    ]
    page = "\n".join(lines) + "\n"

    problems = [
        f"{name} is {status}" for name, (status, _) in (listed | further).items() if status not in STATUSES
    ]
    unexplained = {*exposed_api._EXPOSED.split()} - {
        *exposed_api.public_npu_functions,
        *names.absent_operators,
    }
    problems += [f"The operator {name} is absent without a reason" for name in sorted(unexplained)]
    problems += [
        f"The operator {name} is not absent" for name in names.absent_operators if name in names.operators
    ]
    if counts["absent"] > MOST_MISSING:
        problems.append(f"{counts['absent']} names are absent, and at most {MOST_MISSING} may be")
    if "--check" not in sys.argv:
        PAGE.write_text(page)
    elif PAGE.read_text() != page:
        problems.append("docs/names.md is out of date: run `anypu run python scripts/write_names_page.py`")
    print("\n".join(problems), end="\n" * bool(problems), file=sys.stderr)
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
