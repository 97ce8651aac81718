"""Copies, views, storages and files."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close

from support import blocked_stream


def test_npu_is_the_accelerator():
    assert torch.accelerator.current_accelerator().type == "npu"
    assert torch.accelerator.device_count() == torch.npu.device_count() == 4
    assert torch.ones(1).npu(2).device == torch.device("npu:2")
    assert torch.nn.Linear(1, 1).npu(1).weight.device == torch.device("npu:1")
    assert torch.nn.LazyLinear(1).npu()(torch.ones(3).npu()).is_npu
    with pytest.raises(RuntimeError, match="no device npu:4"):
        torch.ones(1, device="npu:4")


def test_moving_a_model_keeps_its_parameter_objects():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    for device in ("npu:0", "npu:1", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert weight.device == torch.device(device)
        model(torch.ones(2, device=device)).sum().backward()


@pytest.mark.parametrize("source", ["cpu", "npu:0", "npu:1"])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_copies_convert_broadcast_and_keep_neighbours(source, non_blocking):
    values = torch.randn(4, 6, dtype=torch.complex64)
    expected, actual = (
        torch.zeros(3, 6, 8, dtype=torch.complex128, device=device) for device in ("cpu", "npu")
    )
    expected[..., ::2].copy_(values.conj().T)
    actual[..., ::2].copy_(values.to(source).conj().T, non_blocking)
    assert_close(actual.cpu(), expected)
    assert_close(actual.conj().imag.to(source).cpu(), expected.conj().imag)
    with pytest.raises(RuntimeError, match="size of tensor"):
        actual.copy_(values.to(source), non_blocking)


def test_non_blocking_copies_return_before_the_stream_runs():
    pinned, pageable = torch.arange(9000.0).pin_memory(), torch.ones(9000)
    assert pinned.is_pinned() and pinned[5:].is_pinned() and not pageable.is_pinned()
    with blocked_stream():
        total = pinned.npu(non_blocking=True) + pageable.npu(non_blocking=True)
        back = total.to("cpu", non_blocking=True)
        # Pageable memory was staged, and freed pinned memory is not handed out while a transfer needs it.
        pageable.zero_()
        del pinned
        torch.zeros(9000).pin_memory()
    torch.npu.synchronize()
    assert back.is_pinned()
    assert_close(back, torch.arange(9000.0) + 1)


def test_a_copy_between_devices_is_ordered_on_both():
    with blocked_stream():
        x = torch.ones(9000, device="npu:0") * 3
        y = x.to("npu:1") + 1
    assert y.sum().item() == 4 * 9000


def test_views_share_memory():
    x = torch.zeros(4, 4, device="npu")
    x.T[1].fill_(1), x.diagonal().add_(2), x.view(torch.int32)[3, 0].fill_(0x40800000)
    torch.view_as_complex(x.view(8, 2))[1].fill_(5 + 6j)
    assert x.tolist() == [[2, 1, 5, 6], [0, 3, 0, 0], [0, 1, 2, 0], [4, 1, 0, 2]]


def test_resize_keeps_values_and_views():
    x = torch.arange(4.0, device="npu")
    view = x[2:]
    with blocked_stream():
        x.resize_(100000)[3] += 10
    assert view.tolist() == [2, 13]


def test_a_storage_can_be_freed_and_regained():
    x = torch.ones(1000, device="npu")
    before = torch.npu.memory_allocated()
    x.untyped_storage().resize_(0)
    assert torch.npu.memory_allocated() < before
    for use in (x.sum, x.cpu, x.zero_):
        with pytest.raises(RuntimeError, match="past its storage"):
            use()
    x.untyped_storage().resize_(4000)
    assert x.fill_(2).sum().item() == 2000


def test_storages_move_and_back_tensors():
    storage = torch.arange(6.0).untyped_storage().npu(1)
    assert storage.is_npu and storage.device.index == 1
    x = torch.empty(0, device="npu:1").set_(storage, 1, (2, 2), (2, 1))
    assert x.tolist() == [[1, 2], [3, 4]]
    assert storage.cpu().tolist() == storage.clone().tolist() == torch.arange(6.0).untyped_storage().tolist()
    assert x.set_().numel() == 0


def test_a_lazy_clone_is_copied_on_its_first_write():
    x = torch.ones(9000, device="npu")
    clone = x._lazy_clone()
    clone += 1
    assert (x.sum().item(), clone.sum().item()) == (9000, 18000)


@pytest.mark.parametrize(
    ("map_location", "device"), [(None, "npu:1"), ("cpu", "cpu"), ({"npu:1": "npu:3"}, "npu:3")]
)
def test_save_and_load_keep_values_and_sharing(map_location, device):
    x = torch.arange(9000.0, device="npu:1") * 2
    file = io.BytesIO()
    torch.save({"whole": x, "part": x[1::2]}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=map_location)
    assert_close(loaded["whole"], x.to(device))
    loaded["part"].zero_()
    assert loaded["whole"][:4].tolist() == [0, 0, 4, 0]


def test_deepcopy_and_printing():
    x = torch.tensor([1.5, 2.0], device="npu")
    assert repr(copy.deepcopy(x)) == "tensor([1.5000, 2.0000], device='npu:0')"
