"""Dispatch modes that capture `torch.cond` as conditional nodes of a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_npu.npu import graphs
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = ["ControlFlowOpWarmupDispatchMode", "NPUGraphCaptureControlFlowOpDispatchMode"]


def if_else_node(
    pred: torch.Tensor, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    """Captures both branches, so that they leave their results in the same tensors."""
    if pred.device.type != "npu":
        raise ValueError("Conditions must be on an npu device" + pta_error(ErrCode.PARAM))
    graph = graphs.NPUGraph.get_currently_capturing_graph()

    def captured_if(condition: torch.Tensor, body: Callable[[], Any]) -> Any:
        graph.begin_capture_to_if_node(condition)
        try:
            return body()
        finally:
            graph.end_capture_to_conditional_node()

    def overwrite_results() -> None:
        for result, value in zip(tree_leaves(results), tree_leaves(false_fn(*operands)), strict=True):
            result.copy_(value)

    otherwise = pred.logical_not()
    # Copies, since a branch may return an operand, which the other would then overwrite.
    results = captured_if(pred, lambda: tree_map_only(torch.Tensor, torch.clone, true_fn(*operands)))
    captured_if(otherwise, overwrite_results)
    return results


class NPUGraphCaptureControlFlowOpDispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def _branch(self, func: Any, args: Sequence[Any]) -> Any:
        with self:
            return if_else_node(*args)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            self._branch(func, args) if func is torch.ops.higher_order.cond else func(*args, **kwargs or {})
        )


class ControlFlowOpWarmupDispatchMode(NPUGraphCaptureControlFlowOpDispatchMode):
    """Outside a capture it runs the branch that is taken. No kernel needs to be warmed up here."""

    def _branch(self, func: Any, args: Sequence[Any]) -> Any:
        return super()._branch(func, args) if graphs.is_current_stream_capturing() else func(*args)
