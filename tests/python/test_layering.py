"""The folders of src/ form layers at every level: none includes another that includes it back."""

import graphlib
import re
from collections import defaultdict
from pathlib import PurePosixPath

import pytest

from support import ROOT

SOURCES = ROOT / "src"
WITHOUT_PYTORCH = ["base", "chip", "runtime", "collectives", "hifloat8/core", "corruption/core"]
# Including a public header depends on the folder that implements it.
PUBLIC_HEADERS = {
    **dict.fromkeys(["device", "memory", "precision", "random", "stream"], "portable/device"),
    "dist": "portable/dist",
    "hifloat8": "hifloat8",
    "check_matmul": "corruption",
    "npu": "enable",
    "anypu": "enable",
}


def source_texts():
    files = (path for path in SOURCES.rglob("*") if path.suffix in (".h", ".cpp", ".inc"))
    return {PurePosixPath(path.relative_to(SOURCES)): path.read_text() for path in files}


def includes(texts):
    """Pairs of a file and the folder of one of our headers that it includes."""
    for path, text in texts.items():
        for header in map(PurePosixPath, re.findall(r'^#include "(.+?)"', text, re.MULTILINE)):
            if header.parts[0] == "anypu":
                yield path, PurePosixPath(PUBLIC_HEADERS[header.stem])
            elif header in texts:
                yield path, header.parent


def find_cycle(pairs):
    """In each folder, its own files are one node and each subfolder is another."""
    graphs = defaultdict(lambda: defaultdict(set))
    for path, target in pairs:
        ours, theirs = (*path.parent.parts, "."), (*target.parts, ".")
        if ours != theirs:
            depth = next(depth for depth, part in enumerate(ours) if part != theirs[depth])
            graphs[ours[:depth]]["/".join(ours[: depth + 1])].add("/".join(theirs[: depth + 1]))
    for graph in graphs.values():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            return error.args[1]
    return None


def lies_in(path, folders):
    return any(path.is_relative_to(folder) for folder in folders)


def test_no_level_has_a_cycle():
    assert find_cycle(includes(source_texts())) is None


@pytest.mark.parametrize(
    ("file", "header"),
    [
        ("npu/launch/launch.cpp", "npu/graph/graph.h"),
        ("npu/handles.h", "npu/launch/launch.h"),
        ("runtime/streams/stream.cpp", "runtime/sanitizer/sanitizer.h"),
        ("npu/aten/copy.cpp", "anypu/npu.h"),
        ("base/text.cpp", "runtime/runtime.h"),
    ],
)
def test_a_cycle_would_be_found(file, header):
    texts = source_texts()
    texts[PurePosixPath(file)] += f'#include "{header}"\n'
    assert find_cycle(includes(texts))


def test_the_lowest_layers_are_free_of_pytorch():
    texts = source_texts()
    for path, text in texts.items():
        if lies_in(path, WITHOUT_PYTORCH):
            assert not re.search(r'#include [<"](torch|ATen|c10|anypu)/', text), path
    for path, target in includes(texts):
        assert not lies_in(path, WITHOUT_PYTORCH) or lies_in(target, WITHOUT_PYTORCH), path


def test_the_portable_api_never_includes_the_device():
    allowed = ["portable", "base", "torch_compat", "cuda_driver"]
    for path, target in includes(source_texts()):
        assert not lies_in(path, ["portable"]) or lies_in(target, allowed), path


def test_only_the_executors_know_which_one_runs():
    texts = source_texts()
    for path, target in includes(texts):
        if lies_in(target, ["npu/executors"]):
            assert lies_in(path, ["npu/executors", "enable", "bindings"]), path
    readers = {str(path.parent) for path, text in texts.items() if re.search(r"(\.|::)on_gpu\b", text)}
    assert readers == {"runtime/settings", "bindings/options", "npu/executors"}


def test_only_the_launch_decides_about_blocking():
    readers = {str(path) for path, text in source_texts().items() if "operators_block(" in text}
    assert readers == {"runtime/runtime.h", "runtime/runtime.cpp", "npu/launch/launch.cpp"}
