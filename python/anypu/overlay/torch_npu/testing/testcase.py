"""The base class of the vendor's tests. It gives the verdicts that the vendor's does, in other words."""

import contextlib
import os
import random
import re
import unittest
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Number
from typing import Any

import expecttest
import torch

from ._comparisons import AbsoluteComparison, largest_error, relative_difference
from .common_utils import set_npu_device

__all__ = ["TestCase", "run_tests"]


def run_tests() -> None:
    unittest.main()


@contextlib.contextmanager
def _every_warning() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


class TestCase(expecttest.TestCase):
    precision = 1e-5
    exact_dtype = False
    maxDiff = None
    npu_device: str

    def __init__(self, method_name: str = "runTest", *, methodName: str | None = None) -> None:
        super().__init__(methodName or method_name)

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", "666"))
        random.seed(seed)
        torch.manual_seed(seed)

    def _fail_for(self, difference: str | None, message: object) -> None:
        if difference is not None:
            self.fail(f"{difference} : {message}" if message else difference)

    def _tolerance_and_message(self, prec: float | str | None, message: Any) -> tuple[float, Any]:
        """unittest has the message in the place of the tolerance."""
        return (self.precision, prec or message) if isinstance(prec, str | None) else (prec, message)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Half precision takes `prec16`. Except in bfloat16, that share of the elements may be wrong."""
        self._fail_for(relative_difference(x, y, prec, prec16, auto_trans_dtype), message)

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: Any = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Numbers and tensors, also inside containers, may differ by `prec`."""
        tolerance, message = self._tolerance_and_message(prec, message)
        exact_dtype = self.exact_dtype if exact_dtype is None else exact_dtype
        self._fail_for(AbsoluteComparison(tolerance, allow_inf, exact_dtype).difference(x, y), message)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str | None = None,
        delta: float | None = None,
        allow_inf: bool | None = None,
    ) -> None:
        self.assertEqual(x, y, 10**-places if places else delta, msg, bool(allow_inf))

    def assertNotEqual(self, x: Any, y: Any, prec: float | str | None = None, message: Any = "") -> None:
        tolerance, message = self._tolerance_and_message(prec, message)
        if torch.is_tensor(x) and torch.is_tensor(y):
            differs = x.shape != y.shape or largest_error(x, y, allow_inf=True) >= tolerance
            self._fail_for(None if differs else f"They differ by less than {tolerance}", message)
        elif not (isinstance(x, Number) and isinstance(y, Number) and tolerance == 0):
            super().assertNotEqual(x, y, message)

    def assertTensorsSlowEqual(
        self, x: torch.Tensor, y: torch.Tensor, prec: float | None = None, message: str = ""
    ) -> None:
        self.assertEqual(x, y, prec, message, exact_dtype=True)

    def assertObjectIn(self, obj: object, iterable: Iterable[object]) -> None:
        self.assertTrue(any(each is obj for each in iterable), "object not found in iterable")

    def assertExpectedRaises(
        self, exc_type: Any, call_fn: Callable[..., object], *args: Any, **kwargs: Any
    ) -> None:
        """Compares the error's text with the file that `assertExpected` keeps."""
        subname = kwargs.pop("subname", None)
        with self.assertRaises(exc_type) as caught:
            call_fn(*args, **kwargs)
        self.assertExpected(str(caught.exception), subname)

    def assertExpectedStripMangled(self, s: str, subname: str | None = None) -> None:
        self.assertExpected(re.sub(r"__torch__[^ ]+", "", s), subname)

    def assertExpected(self, s: str, subname: str | None = None) -> None:
        """PyTorch's comparison with `expect/CLASS.TEST[-SUBNAME].expect`, beside the test's file."""
        from torch.testing._internal import common_utils

        common_utils.TestCase.assertExpected(self, s, subname)  # type: ignore[arg-type]

    def assertNotWarn(self, call_fn: Callable[[], object], msg: str = "") -> None:
        with _every_warning() as caught:
            call_fn()
        self._fail_for(f"It warned: {caught[0].message}" if caught else None, msg)

    def assertWarns(self, call_fn: Callable[[], object], msg: str = "") -> None:  # type: ignore[override]
        with _every_warning() as caught:
            call_fn()
        self._fail_for(None if caught else "It did not warn", msg)

    @contextlib.contextmanager
    def maybeWarnsRegex(self, category: type[Warning], regex: str = "") -> Iterator[None]:
        """The block may give such warnings, and no others."""
        with _every_warning() as caught:
            warnings.filterwarnings("ignore", regex, category)
            yield
        self._fail_for("; ".join(str(each.message) for each in caught) or None, "Caught unexpected warnings")

    def genSparseTensor(
        self, size: Sequence[int], sparse_dim: int, nnz: int, is_uncoalesced: bool, device: Any = "cpu"
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A random COO tensor, with its indices and values. An uncoalesced one has each index twice."""
        if nnz > 0 and 0 in size[:sparse_dim]:
            raise RuntimeError(f"invalid arguments: a tensor of size {size} has no place for {nnz} values")
        extents = torch.tensor(size[:sparse_dim]).reshape(sparse_dim, 1)
        indices = (torch.rand(sparse_dim, nnz) * extents).long().repeat(1, 1 + is_uncoalesced)
        values = torch.randn(indices.size(1), *size[sparse_dim:])
        tensor = torch.sparse_coo_tensor(indices.to(device), values.to(device), list(size))
        tensor = tensor if is_uncoalesced else tensor.coalesce()
        return tensor, tensor._indices().clone(), tensor._values().clone()

    def safeCoalesce(self, t: torch.Tensor) -> torch.Tensor:
        """Coalesces it, and checks the result against the CPU's."""
        merged, on_cpu = t.coalesce(), t.detach().cpu().coalesce()
        self.assertTrue(merged.is_coalesced())
        self.assertEqual([merged._indices(), merged._values()], [on_cpu._indices(), on_cpu._values()])
        return merged

    def safeToDense(self, t: torch.Tensor) -> torch.Tensor:
        return self.safeCoalesce(t).to_dense()
