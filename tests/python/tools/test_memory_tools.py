import pickle

import pytest
import torch
from torch.cuda import _memory_viz

from support import since

MIB = 2**20


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="npu")


def test_a_snapshot_opens_in_pytorchs_viewer(tmp_path):
    torch.npu.memory._record_memory_history(max_entries=4)
    try:
        for _ in range(9):
            kept = allocate(3 * MIB)
        torch.npu.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    finally:
        torch.npu.memory._record_memory_history(None)
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    [block] = [
        block
        for segment in snapshot["segments"]
        for block in segment["blocks"]
        if block["address"] == kept.data_ptr()
    ]
    assert (block["state"], block["requested_size"], block["frames"][0]["name"]) == (
        "active_allocated",
        3 * MIB,
        "allocate",
    )
    assert [step["action"] for step in snapshot["device_traces"][0]][1:] == [
        "alloc",
        "free_requested",
        "free_completed",
    ]
    assert (
        sum(s["total_size"] for s in snapshot["segments"] if s["device"] == 0) == torch.npu.memory_reserved()
    )
    assert "total_reserved" in _memory_viz.segsum(snapshot)
    assert "3.0MiB" in _memory_viz.trace(snapshot)
    assert f"{torch.npu.memory_allocated() / MIB:,.2f} MiB" in torch.npu.memory_summary()


def test_a_pool_keeps_its_memory_apart_while_it_lives():
    pool = torch.npu.MemPool()
    with torch.npu.use_mem_pool(pool):
        address = allocate(1000).data_ptr()
        assert pool.use_count() == 2
    assert allocate(1000).data_ptr() != address
    assert len(torch.npu.memory_snapshot(pool.id)) == 1 < len(torch.npu.memory_snapshot())
    torch.npu.empty_cache()
    assert [segment["address"] for segment in pool.snapshot()] == [address]
    reserved = torch.npu.memory_reserved()
    assert pool.use_count() == 1
    del pool
    assert torch.npu.memory_reserved() == reserved - 2 * MIB


def test_a_trace_names_the_pool_of_each_step():
    pool = torch.npu.MemPool()
    torch.npu.memory._record_memory_history()
    try:
        with torch.npu.use_mem_pool(pool):
            allocate(1000)
        allocate(1000)
        trace = torch.npu.memory._snapshot()["device_traces"][0]
    finally:
        torch.npu.memory._record_memory_history(None)
    assert [step["pool_id"] for step in trace if step["action"] == "alloc"] == [pool.id, (0, 0)]


def test_a_pool_can_lend_its_blocks_and_keep_them_whole():
    torch.npu.empty_cache()
    pool = torch.npu.MemPool(use_on_oom=True, no_split=True)
    with torch.npu.use_mem_pool(pool):
        address = allocate(64 * MIB).data_ptr()
    before = torch.npu.memory_allocated()
    torch.npu.set_per_process_memory_fraction(0.0)
    try:
        borrowed = allocate(40 * MIB)
    finally:
        torch.npu.set_per_process_memory_fraction(1.0)
    assert borrowed.data_ptr() == address and torch.npu.memory_allocated() - before == 64 * MIB


def test_the_statistics_have_the_vendors_keys():
    torch.npu.host_empty_cache()
    before = torch.npu.host_memory_stats()["host_alloc_time.count"]
    torch.ones(MIB).pin_memory()
    assert torch.npu.host_memory_stats()["host_alloc_time.count"] == before + 1


@since("2.9", "torch.accelerator's memory")
def test_torch_accelerator_has_the_same_statistics():
    kept = torch.ones(MIB, device="npu")
    assert set(torch.accelerator.memory_stats()) <= set(torch.npu.memory_stats())
    assert torch.accelerator.memory_allocated() == torch.npu.memory_allocated() >= kept.nbytes


def test_allocator_settings_change_splitting_and_rounding():
    torch.npu.empty_cache()
    torch.npu.memory._set_allocator_settings(" Max_Split_Size_MB : 32, roundup_power2_divisions:4,")
    try:
        large = allocate(64 * MIB).data_ptr()
        before, small = torch.npu.memory_allocated(), allocate(17 * MIB)
        assert small.data_ptr() != large and torch.npu.memory_allocated() - before == 20 * MIB
        assert torch.npu.memory_stats()["oversize_segments.current"] == 1
    finally:
        torch.npu.memory._set_allocator_settings("expandable_segments:False")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_split_size_mb:19", "at least the large"),
        ("backend:native", "is not one of the keys"),
        ("expandable_segments:True,garbage_collection_threshold:0.5", "cannot go with"),
    ],
)
def test_bad_allocator_settings_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        torch.npu.memory._set_allocator_settings(text)


def test_the_sync_debug_mode_warns_and_raises():
    x = torch.ones(1, device="npu")
    try:
        torch.npu.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchronizing NPU operation"):
            x.item()
        torch.npu.set_sync_debug_mode(2)
        x + 1
        with pytest.raises(RuntimeError, match="synchronizing NPU operation: aten::nonzero"):
            x.nonzero()
    finally:
        torch.npu.set_sync_debug_mode(0)


@since("2.10", "torch.accelerator.get_memory_info")
def test_torch_accelerator_may_be_pointed_at_the_device_module(monkeypatch):
    """Inference servers do so, and the module must not call back."""
    shared = {name: name for name in set(torch.accelerator.__all__) & set(torch.npu.__all__)}
    for theirs, ours in (
        shared
        | {
            "get_memory_info": "mem_get_info",
            "current_device_index": "current_device",
            "set_device_index": "set_device",
        }
    ).items():
        monkeypatch.setattr(torch.accelerator, theirs, getattr(torch.npu, ours))
    torch.npu.empty_cache()
    before = torch.npu.memory_reserved()
    torch.empty(2**26, device="npu")
    arguments = {"set_stream": [torch.npu.current_stream()], "manual_seed": [0], "manual_seed_all": [0]}
    for name in sorted(shared):
        getattr(torch.accelerator, name)(*arguments.get(name, []))
    torch.accelerator.reset_peak_memory_stats()
    assert torch.npu.max_memory_reserved() == before and torch.accelerator.get_memory_info()[1] == 2**32
