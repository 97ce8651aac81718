"""Operators that print or save tensors when their stream gets there, and so in each replay of a graph."""

import collections
import datetime
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch.fx.node import has_side_effect

from anypu._native import C

from ..utils._error_code import ErrCode, pta_error
from ._device import device_of

_library = torch.library.Library("npu", "FRAGMENT")
_numbers: dict[Path, Iterator[int]] = collections.defaultdict(itertools.count)


def _with_values(
    name: str, tensors: Sequence[torch.Tensor], use: Callable[[list[torch.Tensor]], None]
) -> None:
    if len({tensor.device for tensor in tensors}) != 1:
        raise ValueError(f"{name} takes tensors of one device" + pta_error(ErrCode.PARAM))
    if tensors[0].is_cpu:
        return use(list(tensors))
    keys = [f"input{index}" for index in range(len(tensors))]

    def run(**aliases: torch.Tensor) -> None:
        use([aliases[key].to("cpu", memory_format=torch.contiguous_format, copy=True) for key in keys])

    with device_of(tensors[0]):
        C.npu.launch_python(f"npu::{name}", run, dict(zip(keys, tensors, strict=True)), set())


def _print(input: torch.Tensor, *, tensor_name: str | None = None) -> None:
    label = "" if tensor_name is None else f"{tensor_name}="
    rest = f", shape={tuple(input.shape)}, dtype={input.dtype}"
    _with_values("print_npugraph_tensor", [input], lambda got: print(f"{label}{got[0]!s}{rest}", flush=True))


def _file_for(save_path: str | None, device: torch.device, overwrite: bool) -> Path:
    if save_path is not None and save_path.rpartition("/")[2] == "":
        raise ValueError("save_path must include a file name" + pta_error(ErrCode.PARAM))
    given = Path(save_path or f"tensor_{datetime.datetime.now():%Y%m%d_%H%M%S_%f}")
    place = "" if device.type == "cpu" else f"_device_{device.index}"
    path = given.with_name(f"{given.stem}{place}{given.suffix or '.pt'}")
    return path if overwrite else path.with_stem(f"{path.stem}_{next(_numbers[path])}")


def _save(
    input: torch.Tensor | list[torch.Tensor], *, save_path: str | None = None, overwrite: bool = False
) -> None:
    """The call chooses the file, so each replay writes the same one."""
    is_one = isinstance(input, torch.Tensor)
    tensors = [input] if isinstance(input, torch.Tensor) else input
    path = _file_for(save_path, tensors[0].device, overwrite)
    _with_values("save_npugraph_tensor", tensors, lambda got: torch.save(got[0] if is_one else got, path))


def define_operators() -> None:
    options = "*, str? save_path=None, bool overwrite=False"
    kernels: dict[str, Callable[..., None]] = {
        "print_npugraph_tensor(Tensor input, *, str? tensor_name=None) -> ()": _print,
        f"save_npugraph_tensor(Tensor input, {options}) -> ()": _save,
        f"save_npugraph_tensor.tensor_list(Tensor[] input, {options}) -> ()": _save,
    }
    for schema, kernel in kernels.items():
        _library.define(schema)
        name = schema.partition("(")[0]
        for key in ("CPU", "PrivateUse1"):
            _library.impl(name, kernel, key)
        _library.impl(name, lambda *_, **__: None, "Meta")
        packet, _, overload = name.partition(".")
        has_side_effect(getattr(getattr(torch.ops.npu, packet), overload or "default"))
