"""Launchers' variables and stored metadata: a value within its limits, or an error that says why not."""

import contextlib
import io
import os
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import anypu
import torch_npu
from anypu._hifloat8_tensor import _rebuild_v1
from stress.usage import SCALE
from torch_npu.utils.storage import _rebuild_npu_tensor

fuzz = settings(max_examples=300 * min(SCALE, 30), deadline=None, derandomize=True, database=None)
NUMBERS = st.integers(-2, 9) | st.sampled_from([2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1, -(2**63), 2**64])
RUNS = st.lists(st.builds("{}(x{})".format, NUMBERS, NUMBERS) | NUMBERS.map(str), max_size=3).map(",".join)
BYTES = st.binary(max_size=6).map(lambda raw: os.fsdecode(raw.replace(b"\0", b"")))
VALUES = NUMBERS.map(str) | NUMBERS.map(" {} ".format) | RUNS | BYTES | st.just("9" * 5000)
FAMILIES = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    [f"SLURM_{name}" for name in ("PROCID", "NTASKS", "LOCALID", "NODEID", "NNODES", "TASKS_PER_NODE")],
]
LAUNCHES = st.one_of(
    st.builds(
        dict.__or__,
        st.just({rank: "1", size: "8"}),
        st.dictionaries(st.sampled_from([rank, size, *others]), VALUES, max_size=3),
    )
    for rank, size, *others in FAMILIES
)


@fuzz
@given(LAUNCHES)
@example({"SLURM_PROCID": "1", "SLURM_NTASKS": "8", "SLURM_TASKS_PER_NODE": str(2**32 + 1)})
def test_launchers_variables(variables):
    with mock.patch.dict(os.environ, variables):
        try:
            local_size = anypu.dist.local_world_size()
            assert 0 <= anypu.dist.rank() < anypu.dist.world_size() and anypu.dist.local_rank() >= 0
        except (ValueError, RuntimeError) as error:
            assert len(str(error)) < 400 and not isinstance(error, UnicodeError)
            assert any(word in str(error) for word in (*variables, "task count", "init()"))
            return
    if variables.get("SLURM_TASKS_PER_NODE", "").strip() and anypu.dist.world_size() > 1:
        assert str(local_size) in variables["SLURM_TASKS_PER_NODE"]


@pytest.fixture(autouse=True, scope="module")
def _warnings_left_for_other_tests():
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(False)


class Stored:
    """Is pickled as this call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


TENSORS = st.builds(
    lambda shape, dtype: torch.ones(shape, dtype=dtype),
    st.sampled_from([(), (0,), (3,), (2, 3)]),
    st.sampled_from([torch.uint8, torch.int8, torch.float32, torch.float64, torch.int64]),
)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.int32])
ANYTHING = st.none() | st.booleans() | NUMBERS | st.floats() | st.text(max_size=3) | TENSORS | DTYPES


@fuzz
@given(
    st.sampled_from([anypu.HiFloat8Tensor, torch.Tensor]),
    TENSORS | ANYTHING,
    DTYPES | ANYTHING,
    st.none() | ANYTHING,
)
def test_a_stored_hifloat8_tensor(kind, data, dtype, scale):
    try:
        loaded = reloaded(Stored(_rebuild_v1, kind, data, dtype, scale, False))
    except ValueError as error:
        assert "HiFloat8" in str(error)
        return
    assert loaded.from_hifloat8().shape == data.shape and loaded.dtype == dtype


SHAPES = st.lists(NUMBERS.filter(lambda number: abs(number) < 2**63), max_size=3).map(tuple)


@fuzz
@given(st.integers(-1, 14), SHAPES, SHAPES, st.integers(-2, 60) | ANYTHING)
@example(0, (3, 4), (4, 1), 29)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tensor_of_the_vendors_older_checkpoints(offset, size, stride, format):
    storage = torch.arange(12.0).storage()
    try:
        loaded = reloaded(Stored(_rebuild_npu_tensor, storage, offset, size, stride, False, {}, format))
    except (RuntimeError, ValueError):
        return
    assert loaded.shape == size and torch_npu.get_npu_format(loaded) in list(torch_npu.Format)
    assert (
        not stride
        or not 0 < loaded.numel() < 10**4
        or torch.equal(loaded.cpu(), torch.arange(12.0).as_strided(size, stride, offset))
    )


@fuzz
@given(
    st.lists(st.sampled_from([format.name for format in torch_npu.Format]) | st.text(max_size=5), max_size=3),
    st.integers(0, 5),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_format_in_a_tensors_metadata(names, rank):
    tensor = torch.ones((2,) * rank, device="npu")
    torch._utils.set_tensor_metadata(tensor, {f"npu_format_/{name}": True for name in names})
    loaded = reloaded(tensor)
    assert torch_npu.get_storage_size(loaded) >= loaded.numel() == loaded.sum()


@fuzz
@given(st.binary(min_size=16, max_size=16) | st.binary(max_size=24))
def test_a_generators_state(raw):
    generator = torch.Generator("npu").manual_seed(5)
    with contextlib.suppress(RuntimeError):
        generator.set_state(torch.tensor(list(raw), dtype=torch.uint8))
    valid = len(raw) == 8 or (len(raw) == 16 and raw[8] % 4 == 0)
    assert bytes(generator.get_state().tolist()) == (raw if valid else b"\5").ljust(16, b"\0")
    assert 0 <= torch.rand(1, device="npu", generator=generator) < 1
