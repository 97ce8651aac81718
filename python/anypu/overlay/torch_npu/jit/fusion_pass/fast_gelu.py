from typing import Any

import torch


def fast_gelu_pass(jit_mod: Any) -> None:
    """Replaces each exact GELU by `fast_gelu`, which only approximates it."""
    graph = jit_mod.graph
    for node in graph.findAllNodes("aten::gelu"):
        tensor, form, *out = node.inputs()
        if out or form.toIValue() != "none":
            continue
        fast = graph.create("npu::fast_gelu", [tensor]).insertBefore(node)
        fast.output().setType(node.output().type())
        node.replaceAllUsesWith(fast)
        node.destroy()
    torch._C._jit_pass_dce(graph)
