"""Valid calls of every operator, and mistakes in them. Contracts give most; the families add the others."""

import contextlib
import re
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from anypu._integration.vendor_ops import offered, operator_of
from anypu._native import C
from fused import families
from fused.calls import GROUP
from fused.checking import on_npu

OPTIONS, SIZES = families.merged("OPTIONS"), families.merged("SIZES")
# They only raise.
WITHOUT_STATE = {"npu::npu_apply_adam", "npu::npu_apply_adam_w"}
UNSAMPLED = {*WITHOUT_STATE, *families.joined("UNSAMPLED")}
UNSAMPLED |= {overload.name for overload in offered() if overload.only_allocates}


class Sample(NamedTuple):
    overload: object
    # With CPU tensors.
    arguments: dict
    mistakes: tuple = ()

    @property
    def name(self):
        return self.overload.name.removeprefix("npu::")

    @property
    def operator(self):
        return operator_of(self.overload.name)

    def on_npu(self):
        on_host = self.arguments.keys() & self.overload.on_host
        return on_npu(self.arguments) | {name: self.arguments[name] for name in on_host}

    def outcome(self, arguments, operator=None):
        """The tensors that a call returns and changes, and the gradients of its arguments."""
        results = tree_leaves((operator or self.operator)(**arguments))
        results = [result for result in results if isinstance(result, torch.Tensor)]
        results += tree_leaves([arguments[name] for name in self.overload.written])
        if differentiable := [result for result in results if result.requires_grad]:
            leaves = [x for x in tree_leaves(arguments) if getattr(x, "requires_grad", False)]
            grads = [result.detach().cos() for result in differentiable]
            results += torch.autograd.grad(differentiable, leaves, grads)
        return [result.detach() for result in results]


def with_values(value):
    def fill(like):
        if like.is_floating_point() or like.is_complex():
            return (torch.rand(like.shape) + 0.1).to(like.dtype)
        # All different, and in range for any list that is at least as long.
        return torch.randperm(like.numel()).view(like.shape).to(like.dtype)

    return tree_map_only(torch.Tensor, fill, value)


def with_gradients(overload, arguments):
    # No operator has a gradient through a paged cache.
    if arguments.get("block_table") is not None:
        return arguments
    towards = re.findall(r"\w+", (overload.gradient or "").rpartition("->")[2])
    if overload.is_composed and not overload.written:
        towards = ["input"]
    # That form of the rotation has none.
    for name in arguments.keys() & towards if arguments.get("rotate") is None else ():
        tree_map_only(torch.Tensor, torch.Tensor.requires_grad_, arguments[name])
    return arguments


def samples_of(overloads):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        by_hand, samples = families.written_by_hand(), []
        for overload in overloads:
            calls = [
                (arguments, []) for name, arguments in by_hand if overload.name.removeprefix("npu::") == name
            ]
            calls = calls or with_values(overload.samples(SIZES.get(overload.name, {})))
            for arguments, mistakes in calls:
                arguments = OPTIONS.get(overload.name, {}) | arguments
                samples.append(Sample(overload, with_gradients(overload, arguments), tuple(mistakes)))
        return samples


@contextlib.contextmanager
def group_of_one():
    """The communicator that the samples name."""
    backend = C.distributed.ProcessGroupHCCL
    options = backend.Options()
    options.hccl_config = {"group_name": GROUP}
    group = backend(dist.HashStore(), 0, 1, options)
    assert group.get_hccl_comm_name(0) == GROUP
    yield
    torch.npu.synchronize()


SAMPLES = samples_of(overload for overload in offered() if overload.name not in UNSAMPLED)
NAMES = [sample.name for sample in SAMPLES]
