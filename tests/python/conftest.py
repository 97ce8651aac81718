import signal

import pytest
import torch

import anypu.npu

# A shell's background job ignores Ctrl-C, and so would the processes whose tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Most tests share this process. Those that need other options start their own, with `support.run`.
anypu.npu.enable(devices=4, memory="4GiB", chip="generic")


@pytest.fixture(autouse=True)
def _seeded_and_drained():
    torch.manual_seed(0)
    yield
    for index in range(torch.npu.device_count()):
        torch.npu.synchronize(index)
