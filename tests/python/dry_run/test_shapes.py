"""PyTorch's samples, grown beyond what holds values, give the shapes and dtypes that the CPU computes."""

import itertools
import pickle
import random
import re
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from distributed.ranks import Ranks

# Their shapes depend on values, their time or size grows faster than their operands, or a card differs.
LEFT_OUT = re.compile(
    "nonzero|argwhere|unique|masked_select|linalg|svd|lu$|lu_|qr|cholesky|solve|inverse|matrix_exp|pca|sparse|"
    "combinations|cartesian|kron|outer|diag|dist|cov|corrcoef|meshgrid|einsum|tensordot|conv|attention|special|"
    "gamma|zeta|jiterator|float_power|multilabel|isin$"
)
LEAST_ELEMENTS, MOST_ELEMENTS = 270_000, 2_000_000


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def layouts(function, arguments, device):
    """Tiles each dimension that is as long as the first, which keeps indices valid."""
    first = tensors_in(arguments)[0]
    times = int((LEAST_ELEMENTS / first.numel()) ** (1 / first.shape.count(len(first)))) + 1

    def grown(x):
        repeats = [times if size == len(first) else 1 for size in x.shape]
        if x.numel() * torch.Size(repeats).numel() > MOST_ELEMENTS:
            raise ValueError("too large")
        return x.detach().repeat(repeats).to(device).requires_grad_(x.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, grown, arguments)
    results = tensors_in(function(*args, **kwargs))
    if roots := [x for x in results if x.requires_grad and device == "npu"]:
        torch.autograd.backward(roots, [torch.ones_like(x) for x in roots])
    return [(x.shape, x.dtype) for x in results]


def case_of(op):
    for sample in itertools.islice(op.sample_inputs("cpu", torch.float, op.supports_autograd), 4):
        if {"device", "memory_format"} & sample.kwargs.keys():
            continue
        call = op.op, ((sample.input, *sample.args), sample.kwargs)
        try:
            return op.name, pickle.dumps(call), layouts(*call, "cpu")
        except Exception:
            continue  # It is a lambda, has no dimension, or is not valid once grown.
    return None


def make_cases():
    from conformance.database import op_db

    ops = [op for op in op_db if torch.float in op.supported_dtypes("cpu") and not LEFT_OUT.search(op.name)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(filter(None, map(case_of, random.Random(0).sample(ops, 200))))


def differences(cases):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [
            (name, device)
            for (name, call, expected), device in itertools.product(cases, ("npu", "cpu"))
            if layouts(*pickle.loads(call), device) != expected
        ]


def test_large_results_have_the_shapes_of_the_cpu(job):
    # Importing the database changes PyTorch's flags for good.
    with Ranks(1) as cpu:
        [cases] = cpu.run(make_cases)
    assert len(cases) > 100
    assert job.run(differences, cases, on=[0]) == [[]]
