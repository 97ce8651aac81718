"""Marks as `slow` the tests that start processes or compilers, which `make check` leaves out.

It follows the names that a test and its fixtures use, through the functions and classes of the tests.
"""

import functools
import inspect
import sys
from pathlib import Path

import pytest

TESTS = str(Path(__file__).resolve().parents[1])
STARTERS = {"subprocess", "multiprocessing", "Process", "Pool", "fork", "system", "spawn"}


def _names(code):
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if inspect.iscode(each)))


def _is_in_tests(value):
    module = value if inspect.ismodule(value) else sys.modules.get(getattr(value, "__module__", None))
    return (getattr(module, "__file__", None) or "").startswith(TESTS)


def _starts_something(value, seen):
    if not (inspect.isfunction(value) or inspect.isclass(value)) or value in seen:
        return False
    seen.add(value)
    if inspect.isclass(value):
        used = vars(value).values() if _is_in_tests(value) else []
    elif value.__code__.co_filename.startswith(TESTS):
        names = _names(value.__code__)
        if names & STARTERS or {"torch", "compile"} <= names:
            return True
        used = [value.__globals__.get(name) for name in names]
        modules = [each for each in used if inspect.ismodule(each) and _is_in_tests(each)]
        used += [vars(module).get(name) for module in modules for name in names]
    else:
        used = [getattr(value, "__wrapped__", None)]
    return any(_starts_something(each, seen) for each in used)


@functools.cache
def starts_something(function):
    return _starts_something(function, set())


def mark(item):
    fixtures = [each.func for found in item._fixtureinfo.name2fixturedefs.values() for each in found]
    if item.get_closest_marker("npu_ranks") or any(map(starts_something, [item.function, *fixtures])):
        item.add_marker(pytest.mark.slow)
