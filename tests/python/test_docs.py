import re
import sys

import pytest

from support import ROOT, run, run_plain

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def first_example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readmes_example():
    assert run_plain(first_example("README.md")).stdout.endswith(" 3.0\n")


def test_the_ci_pages_example(tmp_path):
    (tmp_path / "test_example.py").write_text(first_example("docs/ci.md"))
    assert "1 passed" in run(sys.executable, "-m", "pytest", "--npu=2", "--npu-sanitize", cwd=tmp_path).stdout
