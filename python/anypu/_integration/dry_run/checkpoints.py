"""Saves no tensor's values in a dry run, and loads none that are large."""

import dataclasses
import functools
import io
import os
import pickle
import zipfile
from types import ModuleType
from typing import Any

import torch

from anypu._native import C

from ..patching import Patch
from .rebinding import rebind

# No reader of checkpoints takes it.
_NOTE = b"# anypu: a dry run saved this note in the place of tensors, whose values meant nothing.\n"


class _Search(pickle.Pickler):
    """Finds tensors whose values may be made up. Integers on the CPU are the program's data."""

    has_found = False

    def persistent_id(self, value: object) -> str | None:
        if not isinstance(value, torch.Tensor | torch.TypedStorage | torch.UntypedStorage):
            return None
        is_data = isinstance(value, torch.Tensor) and value.is_cpu and not value.is_floating_point()
        self.has_found |= not is_data
        return "tensor"


def _holds_results(value: object) -> bool:
    with open(os.devnull, "wb") as nowhere:
        search = _Search(nowhere)
        try:
            search.dump(value)
        except (pickle.PicklingError, AttributeError, TypeError):
            return True  # It needs a pickler of the program's.
    return search.has_found


def _is_path(file: object) -> bool:
    return isinstance(file, str | os.PathLike)


def _write_note(file: Any) -> None:
    with torch.serialization._open_file_like(file, "wb") as opened:
        opened.write(_NOTE)


def _save_note(tensors: object = None, filename: Any = None, *_: Any, **__: Any) -> None:
    _write_note(filename)


def _patch_serialization(serialization: ModuleType) -> None:
    save, load = serialization.save, serialization.load

    @functools.wraps(save)
    def save_without_values(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        # This is how a storage is pickled, as for another rank.
        is_message = isinstance(f, io.BytesIO) and isinstance(obj, torch.TypedStorage | torch.UntypedStorage)
        if not is_message and _holds_results(obj):
            return _write_note(f)
        # PyTorch would open a path in C++, where nothing guards it.
        with serialization._open_file_like(f, "wb") as file:
            save(obj, file, *args, **kwargs)

    @functools.wraps(load)
    def load_by_mapping(f: Any, *args: Any, **kwargs: Any) -> Any:
        with serialization._open_file_like(f, "rb") as file:
            place, start = file.tell(), file.read(len(_NOTE))
            file.seek(place)
        if start == _NOTE:
            raise pickle.UnpicklingError(f"{f} holds no tensors, because a dry run saved it")
        if _is_path(f) and zipfile.is_zipfile(f):
            f, kwargs["mmap"] = os.fspath(f), True
        return load(f, *args, **kwargs)

    rebind({save: save_without_values, load: load_by_mapping})


def _patch_safetensors(module: ModuleType) -> None:
    rebind({module.save_file: _save_note, module.save: lambda *_, **__: _NOTE})


def _patch_safetensors_writer(module: ModuleType) -> None:
    rebind({module.serialize_file: _save_note})


def _patch_script(native: ModuleType) -> None:
    native.ScriptModule.save = native.ScriptModule._save_for_mobile = _save_note
    native.ScriptModule.save_to_buffer = lambda *_, **__: _NOTE


def _patch_export(export: ModuleType) -> None:
    rebind({export.save: lambda ep, f, **_: _write_note(f)})


def _patch_reader(filesystem: ModuleType) -> None:
    read = filesystem.FileSystemReader.read_data

    @functools.wraps(read)
    def read_what_is_small(reader: Any, plan: Any, planner: Any) -> Any:
        sizes = reader.storage_data
        items = [
            item
            for item in plan.items
            if item.type.name == "BYTE_IO" or sizes[item.storage_index].length <= 2 * C.npu.MOST_VALUE_BYTES
        ]
        return read(reader, dataclasses.replace(plan, items=items), planner)

    filesystem.FileSystemReader.read_data = read_what_is_small


def _patch_saver(saver: ModuleType) -> None:
    vars(saver)["_save_state_dict"] = lambda *_, **__: saver.Metadata({})


CHECKPOINT_PATCHES = [
    Patch("torch.serialization", "save load", "A dry run must keep checkpoints apart.", _patch_serialization),
    Patch("torch._C", "ScriptModule.save", "A dry run must save no model.", _patch_script),
    Patch("torch.export", "save", "A dry run must save no model.", _patch_export),
    Patch("safetensors", "serialize_file", "It writes where nothing guards it.", _patch_safetensors_writer),
    Patch("safetensors.torch", "save save_file", "A dry run must save no checkpoint.", _patch_safetensors),
    Patch(
        "torch.distributed.checkpoint.filesystem",
        "FileSystemReader.read_data",
        "A dry run must not read large tensors.",
        _patch_reader,
    ),
    Patch(
        "torch.distributed.checkpoint.state_dict_saver",
        "_save_state_dict",
        "A dry run must save no checkpoint.",
        _patch_saver,
    ),
]
