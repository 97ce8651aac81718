"""Collectives that return a new value of the kind that came in."""

import operator
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as c10d

from .._native import C
from ._job import rank
from ._values import pack

T = TypeVar("T")
Group = c10d.ProcessGroup | None


def _joined(group: Group) -> Group:
    if group is None or isinstance(group, c10d.ProcessGroup):
        return group
    if group == c10d.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"dist: rank {rank()} called a collective of a group that it is not in")
    raise TypeError(f"dist: expected a ProcessGroup, but got {type(group).__name__}")


def _or_refuse(group: Group, prepare: Callable[..., T], *arguments: Any) -> T:
    """If this rank's argument is unusable, tells the ranks that would otherwise wait for it."""
    try:
        return prepare(*arguments)
    except Exception:
        C.portable.refuse(group)
        raise


def _run(
    collective: Callable[..., Any], x: Any, group: Group, check: bool, *more: Any, allow_uint64: bool = False
) -> Any:
    group = _joined(group)
    packed = _or_refuse(group, pack, x, allow_uint64) if check else pack(x, allow_uint64)
    return packed.unpack(collective(packed.tensor, check, packed.weak, group, *more))


def _source(src: int | None) -> int | None:
    return None if src is None else operator.index(src)


def all_reduce(x: Any, op: str = "mean", group: Group = None, *, check: bool = True) -> Any:
    """The "sum", "mean", "max" or "min" over the ranks of a tensor, array, number or list.

    `check=False` skips the comparison of the ranks' arguments, for hot loops.
    """
    # torch.distributed.ReduceOp's members have a name.
    name = op if isinstance(op, str) else getattr(op, "name", repr(op))
    return _run(C.portable.all_reduce, x, group, check, name)


def all_gather(x: Any, group: Group = None, *, check: bool = True) -> Any:
    """The ranks' values, stacked along a new first dimension."""
    return _run(C.portable.all_gather, x, group, check)


def broadcast(x: Any, src: int | None = None, group: Group = None, *, check: bool = True) -> Any:
    """The value of the global rank `src`, by default the group's first member."""
    return _run(C.portable.broadcast, x, group, check, _source(src), allow_uint64=True)


def barrier(group: Group = None) -> None:
    """Waits until every member has called."""
    C.portable.barrier(_joined(group))


def all_gather_object(x: T, group: Group = None) -> list[T]:
    """The ranks' objects, in order. They are pickled, so the ranks must trust each other."""
    group = _joined(group)
    return [
        pickle.loads(data) for data in C.portable.all_gather_bytes(_or_refuse(group, pickle.dumps, x), group)
    ]


def broadcast_object(x: T, src: int | None = None, group: Group = None) -> T:
    """A copy of the object of the global rank `src`, by default the group's first member."""
    group = _joined(group)
    return pickle.loads(
        C.portable.broadcast_bytes(lambda: _or_refuse(group, pickle.dumps, x), _source(src), group)
    )


@contextmanager
def main_process_first(local_only: bool = True) -> Iterator[None]:
    """Runs the block on each host's first rank (or on rank 0 alone), and then on the others.

    They wait for as long as it lives, and raise if it raises or dies.
    """
    block = C.portable.MainFirst(local_only)
    try:
        yield
    except BaseException as error:
        block.leave(f"{type(error).__name__}: {error}".encode(errors="backslashreplace"))
        raise
    block.leave(None)
