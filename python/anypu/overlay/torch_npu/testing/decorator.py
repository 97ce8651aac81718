"""Making a test for each dtype, format and operator. The new tests have the names that the vendor's give."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .common_utils import _Test


class Dtypes:
    def __init__(self, *args: torch.dtype) -> None:
        if not args or not all(isinstance(each, torch.dtype) for each in args):
            raise RuntimeError(f"Dtypes takes one dtype or more, not {args}")
        self.args = args

    def __call__(self, fn: _Test) -> _Test:
        vars(fn)["dtypes"] = self.args
        return fn


class Formats:
    def __init__(self, *args: int) -> None:
        if not args:
            raise RuntimeError("Formats takes one format or more")
        self.args = args

    def __call__(self, fn: _Test) -> _Test:
        vars(fn)["formats"] = self.args
        return fn


def feed_data(func: _Test, new_name: str, *args: Any, **kwargs: Any) -> _Test:
    """A method that calls `func` with these arguments."""

    def test(self: Any) -> Any:
        return func(self, *args, **kwargs)

    functools.update_wrapper(test, func).__name__ = new_name
    return test


def _suffix(values: Iterable[object]) -> str:
    return "".join(f"_{str(value).removeprefix('torch.')}" for value in values)


def _parameter_for(word: str, parameters: Iterable[str]) -> str:
    found = [name for name in parameters if word in name]
    if len(found) != 1:
        raise RuntimeError(f"The test needs one parameter with {word!r} in its name, and has {found}")
    return found[0]


def instantiate_tests(arg: Any = None, **kwargs: Any) -> Any:
    """A class decorator. It replaces each test that has `Dtypes` or `Formats` by one for each combination."""
    for name, func in list(vars(arg).items()):
        choices = {
            word: getattr(func, f"{word}s") for word in ("dtype", "format") if hasattr(func, f"{word}s")
        }
        if not choices:
            continue
        parameters = inspect.getfullargspec(func).args
        keys = [_parameter_for(word, parameters) for word in choices]
        device = {"device": "npu"} if "device" in parameters else {}
        delattr(arg, name)
        for values in itertools.product(*choices.values()):
            full_name = name + _suffix(values)
            setattr(
                arg, full_name, feed_data(func, full_name, **device, **dict(zip(keys, values, strict=True)))
            )
    return arg


def gen_op_input(testcase: str, func: Any, op_info: Any) -> dict[str, Any]:
    """The test's own dtypes and formats, or else the operator's."""
    dtypes = func.dtypes if hasattr(func, "dtypes") else op_info.dtypesIfNPU
    if "test_variant_consistency_eager" in testcase:
        dtypes = {torch.float32 if torch.float32 in op_info.dtypesIfNPU else list(op_info.dtypesIfNPU)[-1]}
    return {"dtype": dtypes, "npu_format": func.formats if hasattr(func, "formats") else op_info.formats}


def gen_ops_testcase(
    cls: type, func: _Test, name: str, keys: Iterable[str], value: Any, op_info: Any
) -> None:
    """Adds one test, which gets the values under those keys, and the operator as `op`."""
    full_name = f"{func.__name__}_{name}{_suffix(value)}"
    test = feed_data(func, full_name, op=op_info, **dict(zip(keys, value, strict=True)))
    for decorate in op_info.get_decorators(cls.__name__, func.__name__, "cpu", value[0], {}):
        test = decorate(test)
    setattr(cls, full_name, test)


def instantiate_ops_tests(op_db: Iterable[Any]) -> Callable[[type], type]:
    """A class decorator. It replaces each test by one for each operator, dtype and format."""
    operators = list(op_db)

    def instantiate(cls: type) -> type:
        for name, func in [(name, getattr(cls, name)) for name in dir(cls) if name.startswith("test_")]:
            for op_info in operators:
                choices = gen_op_input(name, func, op_info)
                for values in itertools.product(*choices.values()):
                    gen_ops_testcase(cls, func, op_info.name, choices, values, op_info)
            delattr(cls, name)
        return cls

    return instantiate
