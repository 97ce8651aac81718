"""The includes match the table of the architecture page."""

import re

import pytest

from support import ROOT

ROWS = re.findall(
    r"^\| `(\w+)` \| (.*?) \|(.*)\|$", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE
)
FOLDERS = sorted(path.name for path in (ROOT / "src").iterdir() if path.is_dir())


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_includes_only_what_its_row_allows(folder):
    [(holds, others)] = [(holds, others) for name, holds, others in ROWS if name == folder]
    allowed = {folder, "anypu", *(FOLDERS if others.strip() == "all" else re.findall(r"`(\w+)`", others))}
    for path in [*(ROOT / "src" / folder).rglob("*.h"), *(ROOT / "src" / folder).rglob("*.cpp")]:
        text = path.read_text()
        assert set(re.findall(r'#include "(\w+)/', text)) <= allowed, path
        if "No PyTorch" in holds:
            assert not re.search(r'#include [<"](torch|ATen|c10|anypu)/', text), path
