import signal

import pytest
import torch

import anypu.npu
import slowness
from support import ON_GPU, ON_REAL_GPU

# A shell's background job ignores Ctrl-C, and so would the processes whose tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Most tests share this process. Those that need other options start their own, with `support.run`.
anypu.npu.enable(devices=4, memory="4GiB", chip="generic")
# On a GPU this is TF32, whose results no comparison with the CPU would accept.
torch.npu.conv.allow_hf32 = not ON_GPU


def pytest_configure(config):
    config.addinivalue_line("markers", "host_only(reason): left out when the device runs on a GPU")
    config.addinivalue_line("markers", "gpu_only: left out unless the device runs on a GPU")
    config.addinivalue_line("markers", "real_gpu: skipped on the stand-in for a GPU")
    config.addinivalue_line(
        "markers", "slow: left out of `make check`; slowness.py sets it where it can tell"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        slowness.mark(item)
        if item.get_closest_marker("real_gpu") and not ON_REAL_GPU:
            item.add_marker(pytest.mark.skip(reason="it needs a real GPU"))
    marker = "host_only" if ON_GPU else "gpu_only"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
    items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.fixture(autouse=True)
def _seeded_and_drained():
    torch.manual_seed(0)
    yield
    for index in range(torch.npu.device_count()):
        torch.npu.synchronize(index)
