import sys

import pytest

from support import ANYPU, ROOT, run


@pytest.mark.parametrize(
    ("options", "backends"),
    [([], "inductor,npugraphs"), (["--sanitize", "--shuffle", "7"], "npugraphs,aot_eager")],
    ids=["plain", "sanitized and shuffled"],
)
def test_random_programs_agree_with_the_cpu(options, backends):
    command = [sys.executable, "-m", "fuzz.run", "--programs", "150", "--backends", backends]
    output = run(ANYPU, "run", "--devices", "2", *options, *command, cwd=ROOT / "tests" / "python").stdout
    assert "150 programs agree" in output
