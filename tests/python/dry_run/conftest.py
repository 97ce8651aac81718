import pytest

from distributed.ranks import joined


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "dry_run":
            item.add_marker(pytest.mark.host_only("a dry run needs no GPU"))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    yield from joined(2, "hccl", tmp_path_factory, dry_run=True)
