"""The vendor's training frameworks, unmodified, from checkouts. This process has the device off."""

import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))
pytest.register_assert_rewrite("training")


@pytest.fixture(scope="session")
def checkout():
    """Gives the folder that a variable of `make mindspeed` names."""

    def find(variable):
        folder = Path(os.environ.get(variable, "")).expanduser()
        if not os.environ.get(variable) or not folder.is_dir():
            pytest.fail(f"{variable} must name a checkout; see docs/mindspeed.md", pytrace=False)
        return folder.resolve()

    return find


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(3000))
