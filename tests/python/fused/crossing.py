"""Runs every sample in each way that this process's options allow, and saves what came out."""

import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fused import table
from fused.samples import SAMPLES, group_of_one


def samples_for(series):
    """The default chip gets all that it can run, and a 950 the rest."""

    def runs_on(name, sample):
        row = table.ROWS[sample.overload.name]
        return row["elsewhere"] != "raise" or name in row["chips"].split(",")

    return [s for s in SAMPLES if runs_on(series, s) and (series == "A2" or not runs_on("A2", s))]


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor) and value.is_npu]


def eager(sample):
    arguments = sample.on_npu()
    torch.manual_seed(1)
    return sample.outcome(arguments)


def captured(sample):
    """The graph is recorded on zeros, so only its replay can give the right values."""
    arguments, graph = sample.on_npu(), torch.npu.NPUGraph()
    with torch.no_grad():
        values = [x.clone() for x in tensors_in(arguments)]
        torch._foreach_zero_(tensors_in(arguments))
    with torch.npu.graph(graph):
        outcome = sample.outcome(arguments)
    with torch.no_grad():
        torch._foreach_copy_(tensors_in(arguments), values)
    torch.manual_seed(1)
    graph.replay()
    torch.npu.synchronize()
    return outcome


def compiled(sample):
    operator, arguments = sample.operator, sample.on_npu()
    torch.compiler.reset()
    torch.manual_seed(1)
    return sample.outcome(arguments, torch.compile(lambda **given: operator(**given), fullgraph=True))


def watched(sample):
    """The sanitizer must see each tensor that the operator reads, writes and returns."""
    arguments, side = sample.on_npu(), torch.npu.Stream()
    torch.npu.synchronize()
    torch.manual_seed(1)
    with torch.npu.stream(side), torch.no_grad():
        results = tensors_in(sample.operator(**arguments))
    written = tensors_in([arguments[name] for name in sample.overload.written])
    # A composed operator is whatever it calls.
    launch = "" if sample.overload.is_composed else sample.overload.name.partition(".")[0]
    for tensor in filter(torch.numel, results + written):
        with pytest.raises(RuntimeError, match=f"(?s)Stream race.*written by {launch}"):
            tensor.detach().clone().sum().item()
    for tensor in tensors_in(arguments):
        if not any(tensor is other for other in written):
            tensor.detach().clone()
        with pytest.raises(RuntimeError, match=f"(?s)Stream race.* by {launch}"):
            tensor.detach().zero_().sum().item()
    torch.npu.synchronize()
    return eager(sample)


def outcomes(way, samples):
    found = []
    for sample in samples:
        try:
            found.append([tensor.cpu() for tensor in way(sample)])
        except BaseException as error:
            raise AssertionError(f"{sample.name} failed when {way.__name__}") from error
    return found


def main(path, series, *ways):
    with group_of_one():
        torch.save({way: outcomes(globals()[way], samples_for(series)) for way in ways}, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
