"""Compares Meta kernels' plans with real kernels' over op_db, and prints the findings as JSON."""

import contextlib
import json
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db

from anypu._native import C
from conformance.operators import functional, variants

SAMPLES = 3


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    C.npu.restart_meta_audit(True)
    for op in op_db:
        dtype = next(
            (d for d in (torch.float32, torch.int64, torch.complex64) if op.supports_dtype(d, "cpu")), None
        )
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        torch.manual_seed(0)
        samples = list(op.sample_inputs("cpu", dtype, differentiable)) if dtype else []
        for sample in samples[:: max(1, len(samples) // SAMPLES)]:
            for _, form, variant in variants(op, sample):
                # A call that fails makes no plan, and the conformance run answers for it.
                with contextlib.suppress(Exception):
                    if form is functional:
                        form(op, variant, "npu")
                    torch.npu.synchronize()
    print(json.dumps(C.npu.restart_meta_audit(False)))


if __name__ == "__main__":
    main()
