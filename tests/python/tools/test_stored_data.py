import io
import threading

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import torch_npu
from support import blocked_stream, run_plain
from torch_npu import Format, get_npu_format, get_storage_size, npu_format_cast


@pytest.fixture
def internal_formats():
    torch.npu.config.allow_internal_format = True
    yield
    torch.npu.config.allow_internal_format = False


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **options)


def test_base_formats_relabel_and_private_ones_need_permission():
    x = torch.ones(2, 3, 4, 5, device="npu")
    assert [str(get_npu_format(t)) for t in (x, x[0].clone(), x[None].clone())] == ["NCHW", "ND", "NCDHW"]
    assert npu_format_cast(x, Format.NHWC) is x and get_npu_format(x[1:]) == Format.NHWC
    with pytest.warns(UserWarning, match="allow_internal_format"):
        assert get_npu_format(npu_format_cast(x, Format.FRACTAL_NZ)) == Format.ND


@pytest.mark.parametrize(
    ("shape", "dtype", "format", "size"),
    [
        ((3, 17, 5), torch.float16, Format.FRACTAL_NZ, 3 * 1 * 2 * 16 * 16),
        ((17, 33), torch.int8, Format.FRACTAL_NZ, 2 * 2 * 16 * 32),
        ((2, 3, 4, 5), torch.float16, Format.NC1HWC0, 2 * 1 * 4 * 5 * 16),
    ],
)
def test_a_private_format_keeps_values_and_survives_saving(internal_formats, shape, dtype, format, size):
    x = torch.randint(9, shape, dtype=dtype, device="npu")
    cast = npu_format_cast(x, format)
    assert (
        cast.data_ptr() != x.data_ptr()
        and get_storage_size(cast) == size
        and get_storage_size(x) == x.numel()
    )
    assert get_npu_format(reloaded(cast)) == format
    assert_close(reloaded(cast, map_location="cpu"), x.cpu())


class OldVendorTensor:
    """Pickles as the vendor's releases up to 2.8 pickle a tensor."""

    def __reduce__(self):
        storage = torch.arange(8.0)._typed_storage()
        return torch_npu.utils.storage._rebuild_npu_tensor, (storage, 2, (2, 3), (3, 1), True, {}, Format.ND)


@pytest.mark.parametrize(
    ("map_location", "device"),
    [
        (None, "npu:0"),
        ("cpu", "cpu"),
        (torch.device("npu:1"), "npu:1"),
        ({"npu:0": "cpu"}, "npu:0"),
        (lambda s, _: s, "npu:0"),
    ],
)
def test_the_vendors_older_checkpoints_load(map_location, device):
    loaded = reloaded(OldVendorTensor(), map_location=map_location)
    assert loaded.requires_grad and loaded.is_leaf
    assert_close(loaded, torch.arange(2.0, 8, device=device).view(2, 3))


def test_plain_pytorch_loads_what_npu_saved(internal_formats, tmp_path):
    torch.save(npu_format_cast(torch.ones(3, 3, device="npu"), Format.FRACTAL_NZ), tmp_path / "x.pt")
    run_plain("import torch; assert torch.load('x.pt', map_location='cpu').sum() == 9", cwd=tmp_path)


def test_a_truncated_file_is_a_clear_error():
    file = io.BytesIO()
    torch.save(torch.ones(999, device="npu"), file)
    with pytest.raises(RuntimeError, match="failed reading zip archive"):
        torch.load(io.BytesIO(file.getvalue()[:3000]))


def test_safetensors_saves_from_and_loads_to_the_device(tmp_path):
    x = torch.randn(9000, device="npu") * 2
    safetensors.torch.save_file({"x": x}, tmp_path / "x")
    assert_close(safetensors.torch.load_file(tmp_path / "x", "npu:1")["x"], x.to("npu:1"))


def test_save_async_returns_at_once_and_saves_the_state_at_the_call(tmp_path):
    x = torch.ones(9000, device="npu")
    with blocked_stream():
        saving = torch_npu.utils.save_async({"x": x.mul_(2)}, tmp_path / "x.pt")
        x.zero_()
    saving.result()
    assert torch.load(tmp_path / "x.pt")["x"].sum() == 18000


def test_a_failed_save_async_is_reported_and_leaves_the_old_file(tmp_path, caplog):
    class OnlyCopyable:
        def __deepcopy__(self, memo):
            return threading.Lock()

    torch.save(1, tmp_path / "x.pt")
    assert isinstance(torch_npu.utils.save_async(OnlyCopyable(), tmp_path / "x.pt").exception(), TypeError)
    assert "could not write" in caplog.text
    assert torch.load(tmp_path / "x.pt") == 1 and len(list(tmp_path.iterdir())) == 1


def test_dlpack_shares_memory():
    x = torch.zeros(4, device="npu:1")
    assert x.__dlpack_device__() == (12, 1)
    for shared in (torch.from_dlpack(x), torch.from_dlpack(torch.to_dlpack(x))):
        shared += 1
    assert x.tolist() == [2] * 4


def test_legacy_types_make_convert_and_recognize():
    x = torch.npu.FloatTensor([1, 2])
    assert x.is_npu and x.type() == "torch.npu.FloatTensor" and torch.npu.LongTensor(2, 3).shape == (2, 3)
    assert isinstance(x, torch.npu.FloatTensor) and not isinstance(x.cpu(), torch.npu.FloatTensor)
    assert_close(torch.ones(2).type(torch.npu.HalfTensor), torch.ones(2, dtype=torch.half, device="npu"))
    assert isinstance(torch.npu.IntStorage(3), torch.npu.IntStorage)
