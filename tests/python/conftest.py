import pytest
import torch

import anypu.npu

# Most tests share this process. Those that need other options start their own, with `support.run`.
anypu.npu.enable(devices=4, memory="4GiB", chip="generic")


@pytest.fixture(autouse=True)
def _seeded_and_drained():
    torch.manual_seed(0)
    yield
    for index in range(torch.npu.device_count()):
        torch.npu.synchronize(index)
