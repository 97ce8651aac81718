"""What the shared libraries export."""

import re
import subprocess
from pathlib import Path

import anypu

LIBRARIES = Path(anypu.__file__).parent / "lib"
HEADERS = Path(anypu.__file__).parent / "include" / "anypu"


def exported(library):
    listing = subprocess.check_output(["nm", "-D", "-C", "--defined-only", LIBRARIES / library], text=True)
    symbols = [line.split(maxsplit=2)[1:] for line in listing.splitlines()]
    # Some linkers list the name of a version as an absolute symbol.
    return {name.partition("@")[0] for kind, name in symbols if kind != "A"}


def test_the_public_library_exports_what_the_headers_declare_and_nothing_else():
    code = re.sub("//.*", "", "".join(header.read_text() for header in HEADERS.glob("*.h")))
    # One declaration for each symbol, so an internal overload of a public name would show.
    declared = re.findall(r"^ *(?:[\w\[][^\n(=]* )?(\w+)\((?:[^{};]|\{\})*\)(?: const)?;", code, re.MULTILINE)
    names = [
        re.fullmatch(r"anypu::(?:(?:dist|npu|hifloat8|Event)::)?(\w+)(?:\[abi:\w+\])?\(.*", symbol)
        for symbol in exported("libanypu.so")
    ]
    assert all(names) and sorted(name[1] for name in names) == sorted(declared)
    assert {"enable", "all_reduce", "elapsed_time", "check_matmul"} <= set(declared)


def test_no_library_can_take_the_place_of_pytorchs_kineto_or_fmt():
    internal = exported("libanypu_internal.so")
    assert any(symbol.startswith("anypu::npu::enable(") for symbol in internal)
    every = internal | exported("libanypu_startup.so")
    assert [symbol for symbol in every if re.search(r"\b(libkineto|fmt)::", symbol)] == []
