"""Writes the source of libanypu.so: entry_points.py NM HEADERS SOURCE LINKER_OPTIONS OBJECT...

The linker options give each function that the headers declare a second name in the internal library. The
source defines the first name again, as an indirect function that the loader resolves to the second. So a
call costs nothing more, and no signature is written twice.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ALIAS = "-Wl,--defsym=anypu_internal{symbol}={symbol}\n"
ENTRY_POINT = """
extern "C" void anypu_internal{symbol}();
extern "C" void (*resolve{symbol}())() {{ return anypu_internal{symbol}; }}
extern "C" void {symbol}() __attribute__((ifunc("resolve{symbol}")));
"""


def declared_functions(header: Path) -> Iterator[str]:
    """The qualified names of the functions that it declares and does not define."""
    scopes: list[str] = []
    for text, end in re.findall(
        r"([^{};]*(?:\{\}[^{};]*)*)([{};])", re.sub(r"(//|#).*", "", header.read_text())
    ):
        if end == "{":
            scope = re.search(r"\b(?:namespace|class|struct) ([\w:]+)\s*$", text)
            scopes.append(scope[1] if scope else "")
        elif end == "}":
            scopes.pop()
        elif all(scopes) and (function := re.match(r"[^=(]*?(\w+)\(", text)):
            yield "::".join([*scopes, function[1]])


def symbol_pattern(name: str) -> str:
    """Matches the symbols of all its overloads, as the Itanium C++ ABI spells them."""
    *scopes, function = [f"{len(part)}{part}" for part in name.split("::")]
    return "_ZNK?" + "".join(scopes) + ("C[12]" if function == scopes[-1] else function) + "(B5cxx11)?E"


def main(nm: str, headers: str, source: str, linker_options: str, *objects: str) -> None:
    listing = subprocess.check_output([nm, "--extern-only", "--defined-only", *objects], text=True)
    symbols = re.findall(r" T (_ZNK?5anypu\w+)", listing)
    public: set[str] = set()
    for name in {name for header in Path(headers).glob("*.h") for name in declared_functions(header)}:
        overloads = list(filter(re.compile(symbol_pattern(name)).match, symbols))
        if not overloads:
            sys.exit(f"include/anypu declares {name}, which the library does not define")
        public.update(overloads)
    for path, form in [(source, ENTRY_POINT), (linker_options, ALIAS)]:
        Path(path).write_text("".join(form.format(symbol=symbol) for symbol in sorted(public)))


if __name__ == "__main__":
    main(*sys.argv[1:])
