import re
import sys
from pathlib import Path

from support import ANYPU, run


def test_a_suite_in_the_vendors_style_passes():
    suite = Path(__file__).with_name("vendor_style_suite.py")
    errors = run(ANYPU, "run", "--devices", "2", sys.executable, suite, SET_NPU_DEVICE="1").stderr
    count = suite.read_text().count("\n    def test_")
    assert re.search(rf"Ran {count} tests.*\n\nOK\n", errors)
