import re
import sys

from support import ANYPU, ROOT, run


def test_a_seeded_slice_of_pytorchs_databases():
    command = [sys.executable, "-m", "conformance.run", "--slice", "400", "--samples", "3"]
    table = run(ANYPU, "run", "--chip", "generic", *command, cwd=ROOT / "tests" / "python").stdout
    assert int(re.search(r"op_db +\d+ +(\d+)", table)[1]) > 3000
