"""Sleep mode, through the substitutes, as a serving engine drives it."""

import gc
from types import ModuleType

import pytest
import torch

import acl
from anypu._substitutes import vllm_ascend_C
from support import captured, run_on

TO_DEVICE, TO_HOST = 1, 2
MIB = 2**20


class Engine:
    def __init__(self):
        self.module, self.handles, self.backups = ModuleType("camem"), {}, {}
        self.module.camem_available = False
        vllm_ascend_C.supply(self.module)
        self.module.init_module(lambda handle: self.handles.update({handle[2]: handle}), self.handles.pop)
        allocator = torch.npu.memory.NPUPluggableAllocator(self.module.lib_name, "my_malloc", "my_free")
        self.pool = torch.npu.MemPool(allocator._allocator)

    def sleep(self):
        torch.npu.synchronize()
        for address, handle in self.handles.items():
            backup = self.backups[address] = torch.empty(handle[1], dtype=torch.uint8)
            assert acl.rt.memcpy(backup.data_ptr(), 2 * handle[1], address, handle[1], TO_HOST) == 0
            self.module.python_unmap_and_release(*handle)

    def wake(self):
        for address, handle in self.handles.items():
            self.module.python_create_and_map(*handle)
            assert (
                acl.rt.memcpy(address, handle[1], self.backups[address].data_ptr(), handle[1], TO_DEVICE) == 0
            )


def free_bytes():
    torch.npu.empty_cache()
    return torch.npu.mem_get_info()[0]


@pytest.fixture
def engine():
    gc.collect()
    before, engine = free_bytes(), Engine()
    yield engine
    del engine.pool
    gc.collect()
    assert free_bytes() == before
    assert not engine.handles


def test_sleeping_frees_the_memory_and_waking_keeps_tensors_and_graphs(engine):
    values = torch.randn(3 * MIB)
    with torch.npu.use_mem_pool(engine.pool):
        large, small = values.npu(), values[:8].npu()
    assert sorted(handle[1] for handle in engine.handles.values()) == [2 * MIB, 12 * MIB]
    graph, result = captured(lambda: large[:8] + small)
    awake = free_bytes()
    for _ in range(2):
        engine.sleep()
        assert free_bytes() == awake + 14 * MIB
        with pytest.raises(RuntimeError, match="memory is asleep"):
            large.sum()
        with pytest.raises(RuntimeError, match="memory is asleep"):
            small.cpu()
        with pytest.raises(RuntimeError, match="cannot be replayed"):
            graph.replay()
        assert acl.rt.memcpy(values.data_ptr(), 4, small.data_ptr(), 4, TO_HOST) != 0
        engine.wake()
        graph.replay()
        assert free_bytes() == awake
        assert large.cpu().equal(values) and result.cpu().equal(values[:8] * 2)


def test_waking_fails_when_others_have_taken_the_room(engine):
    with torch.npu.use_mem_pool(engine.pool):
        kept = torch.ones(64 * MIB, dtype=torch.uint8, device="npu")
    engine.sleep()
    with pytest.raises(RuntimeError, match="no memory to release"):
        engine.module.python_unmap_and_release(*engine.handles[kept.data_ptr()])
    other = torch.empty(free_bytes() - 32 * MIB, dtype=torch.uint8, device="npu")
    with pytest.raises(torch.OutOfMemoryError):
        engine.wake()
    del other
    torch.npu.empty_cache()
    engine.wake()
    assert kept[-1].item() == 1


def test_a_pool_can_end_in_its_sleep(engine):
    with torch.npu.use_mem_pool(engine.pool):
        torch.ones(4, device="npu")
    engine.sleep()
    assert len(engine.handles) == 1


def test_other_libraries_and_bad_copies_are_refused():
    with pytest.raises(RuntimeError, match="card's driver"):
        torch.npu.NPUPluggableAllocator("libmine.so", "my_malloc", "my_free")
    host, device = torch.ones(4), torch.zeros(4, device="npu")
    torch.npu.synchronize()
    for room, count, kind in [(8, 16, TO_DEVICE), (16, 16, 9), (16, 16, TO_HOST), (2**40, 2**40, TO_DEVICE)]:
        assert acl.rt.memcpy(device.data_ptr(), room, host.data_ptr(), count, kind) == 100000
    assert not device.any()


def test_the_sanitizer_sees_a_raw_copy_of_unfinished_work():
    code = """
        import pytest, torch, acl
        host, device = torch.zeros(4), torch.ones(4, device="npu")
        with pytest.raises(RuntimeError, match="acl.rt.memcpy"):
            acl.rt.memcpy(host.data_ptr(), 16, device.data_ptr(), 16, 2)
        torch.npu.synchronize()
        assert acl.rt.memcpy(host.data_ptr(), 16, device.data_ptr(), 16, 2) == 0 and host.all()
    """
    run_on(code, "--sanitize")
