"""`expandable_segments:True`, crossed with what else uses device memory."""

import pytest
import torch
from torch.cuda import _memory_viz

from support import captured, expandable_segments, run_on

MIB = 1 << 20


def filled(mebibytes, value=0):
    return torch.full((mebibytes * MIB,), value, dtype=torch.uint8, device="npu")


def values_of(tensor):
    return tensor[::4096].unique().tolist()


def test_free_pages_go_back_from_between_live_tensors():
    with expandable_segments():
        before = torch.npu.memory_reserved()
        torch.npu.memory._record_memory_history()
        first, middle, last = filled(10, 1), filled(60, 2), filled(10, 3)
        del middle
        torch.npu.empty_cache()
        snapshot = torch.npu.memory._snapshot()
        torch.npu.memory._record_memory_history(None)
        assert torch.npu.memory_reserved() - before == 40 * MIB
        rows = [segment for segment in snapshot["segments"] if segment["is_expandable"]]
        assert [(row["address"] - first.data_ptr(), row["total_size"]) for row in rows] == [
            (0, 20 * MIB),
            (60 * MIB, 20 * MIB),
        ]
        unmapped = [
            step["size"] for step in snapshot["device_traces"][0] if step["action"] == "segment_unmap"
        ]
        assert unmapped == [40 * MIB] and "total_reserved" in _memory_viz.segsum(snapshot)

        again = filled(55, 4)
        assert again.data_ptr() == first.data_ptr() + 10 * MIB
        assert [values_of(each) for each in (first, again, last)] == [[1], [4], [3]]


def test_a_graph_keeps_its_pools_pages():
    with expandable_segments():
        x = filled(20, 2)
        graph, result = captured(lambda: (x + 1) * 2)
        torch.npu.empty_cache()
        assert any(
            each["is_expandable"]
            for each in torch.npu.memory_snapshot()
            if each["segment_pool_id"] == graph.pool()
        )
        graph.replay()
        assert values_of(result) == [6]


def test_a_replay_notices_a_page_that_went_from_the_middle_of_its_input():
    with expandable_segments():
        whole = filled(60)
        graph, _ = captured(whole[::4096].clone)
        del whole
        thirds = [filled(20) for _ in range(3)]
        del thirds[1]
        torch.npu.empty_cache()
        with pytest.raises(RuntimeError, match="has been freed"):
            graph.replay()


FRAGMENTS = """
    import os, subprocess, torch
    os.environ["PYTORCH_NPU_ALLOC_CONF"] = "expandable_segments:True"

    def take(mebibytes):
        return torch.empty(mebibytes << 20, dtype=torch.uint8, device="npu")

    take(100)
    kept = [take(2), take(150)]
    table = subprocess.check_output(["npu-smi", "info", "-t", "proc-mem", "-i", "0"], text=True)
    print(torch.npu.memory_reserved() >> 20, f"id:{os.getpid()} " in table and "(MB):160" in table)
"""
RACES = """
    side = torch.npu.Stream()
    kept[0].zero_()
    torch.npu.empty_cache()
    with torch.npu.stream(side):
        x = torch.ones(1 << 20, device="npu")
    try:
        x + 1
    except RuntimeError:
        torch.npu.synchronize()
        print((x + 1).sum().item() == 2 << 20)
"""


@pytest.mark.host_only("a dry run needs no GPU")
def test_the_variable_is_read_at_the_start_and_avoids_fragmentation():
    assert run_on(FRAGMENTS, "--memory", "200MiB", "--dry-run").stdout == "160 True\n"


def test_the_sanitizer_and_shuffling_work_on_them():
    result = run_on(FRAGMENTS + RACES, "--memory", "200MiB", "--sanitize", "--shuffle", "1")
    assert result.stdout == "160 True\nTrue\n"
