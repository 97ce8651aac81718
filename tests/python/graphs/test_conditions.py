"""Conditional nodes, handlers of updates, and looking at tensors inside a graph."""

import itertools

import pytest
import torch

import torch_npu
from support import captured, since
from torch_npu.npu._npugraph_conditional_nodes import (
    ControlFlowOpWarmupDispatchMode,
    NPUGraphCaptureControlFlowOpDispatchMode,
    if_else_node,
)
from torch_npu.npu._npugraph_handlers import _NPU_GRAPH_OP_HANDLERS

npu = torch.npu


def test_each_replay_decides_nested_conditions_anew():
    outer, inner = (torch.tensor(True, device="npu") for _ in range(2))
    x = torch.arange(3.0, device="npu")

    def nested(x):
        return if_else_node(inner, lambda x: x, lambda x: x + 10, [x])

    graph, result = captured(lambda: if_else_node(outer, nested, lambda x: x * 2, [x]) + 1)
    for first, second in [*itertools.product((True, False), repeat=2)] * 2:
        outer.fill_(first), inner.fill_(second)
        graph.replay()
        assert result.tolist() == [1 + ((n if second else n + 10) if first else 2 * n) for n in range(3)]
    assert x.tolist() == [0, 1, 2]


def test_a_condition_is_read_when_the_replay_gets_there():
    count = torch.zeros((), device="npu")

    def count_to_three():
        graph = npu.NPUGraph.get_currently_capturing_graph()
        for _ in range(2):
            graph.begin_capture_to_if_node(count < 3)
            count.add_(1)
            graph.end_capture_to_conditional_node()

    graph, _ = captured(count_to_three)
    assert [graph.replay() or count.item() for _ in range(3)] == [2, 3, 3]


@since("2.9", "torch.cond under a dispatch mode")
def test_torch_cond_is_captured():
    flag, x = torch.tensor(True, device="npu"), torch.randn(4, device="npu")

    def choose():
        return torch.cond(flag, lambda x: x.sin(), lambda x: x.cos(), (x,))

    with ControlFlowOpWarmupDispatchMode():
        assert torch.equal(choose(), x.sin())
    graph = npu.NPUGraph()
    with npu.graph(graph), NPUGraphCaptureControlFlowOpDispatchMode():
        result = choose()
    flag.fill_(False)
    graph.replay()
    assert torch.equal(result, x.cos())


def test_what_a_conditional_node_refuses():
    flag = torch.tensor(True, device="npu")
    with pytest.raises(RuntimeError, match="must be called before"):
        npu.NPUGraph().begin_capture_to_if_node(flag)
    graph = npu.NPUGraph()
    with pytest.raises(RuntimeError, match="ended inside a conditional node"), npu.graph(graph):
        for bad, words in (
            (torch.tensor(True), "must be on npu"),
            (flag.int(), "bool"),
            (flag.expand(2), "scalar"),
        ):
            with pytest.raises(RuntimeError, match=words):
                graph.begin_capture_to_if_node(bad)
        with pytest.raises(RuntimeError, match="needs a begin"):
            graph.end_capture_to_conditional_node()
        graph.begin_capture_to_if_node(flag)
        with pytest.raises(RuntimeError, match="RNG within"):
            torch.rand(2, device="npu")
    assert not npu.is_current_stream_capturing()


def test_a_programs_handler_updates_its_operator(monkeypatch):
    for name in ("clamp.default", "clamp.out"):
        monkeypatch.setitem(_NPU_GRAPH_OP_HANDLERS, name, None)
    kept = []

    @npu.register_npu_graph_handler(["clamp.default", "clamp.out"])
    class Clamp(npu.NpuGraphOpHandler):
        @classmethod
        def should_handle(cls, func, args, kwargs):
            return args[0].dim() == 1

        @classmethod
        def prepare_capture(cls, func, args, kwargs):
            return super().prepare_capture(torch.ops.aten.clamp.out, args, {"out": torch.empty_like(args[0])})

        @classmethod
        def postprocess_result(cls, result, kwargs):
            return super().postprocess_result(kwargs["out"], kwargs)

        @classmethod
        def get_update_specs(cls, op_name):
            return [*super().get_update_specs(op_name), ("arg", 1, "least")]

        @classmethod
        def update_args(cls, dispatch_record, update_input):
            super().update_args(dispatch_record, update_input)

        @classmethod
        def record_wrap_kwarg(cls, key, value, tensor_param_names):
            kept.append(key in tensor_param_names)
            return super().record_wrap_kwarg(key, value, tensor_param_names)

    x, graph = torch.arange(4.0, device="npu"), npu.NPUGraph()
    with npu.graph(graph, auto_dispatch_capture=True):
        updated, fixed = x.clamp(0), x[None].clamp(1)
    for least in (2, 3):
        graph.update([{"least": least}])
        graph.replay()
        assert updated.tolist() == [max(n, least) for n in range(4)] and fixed.tolist() == [[1, 1, 2, 3]]
    assert kept == [True]


def test_each_replay_prints_and_saves_the_values_of_its_moment(tmp_path, capsys):
    x = torch.zeros(2, device="npu")

    def step():
        x.add_(1)
        torch.ops.npu.print_npugraph_tensor(x, tensor_name="x")
        torch_npu.save_npugraph_tensor(x[:1], save_path=str(tmp_path / "one"))
        torch_npu.save_npugraph_tensor.tensor_list(
            [x, -x], save_path=str(tmp_path / "two.bin"), overwrite=True
        )
        x.add_(10)

    graph, _ = captured(step)
    assert not list(tmp_path.iterdir())
    graph.replay(), graph.replay()
    npu.synchronize()
    rest = "shape=(2,), dtype=torch.float32"
    assert capsys.readouterr().out == f"x=tensor([1., 1.]), {rest}\nx=tensor([12., 12.]), {rest}\n"
    assert torch.load(tmp_path / "one_device_0_0.pt").tolist() == [12]
    assert [each.tolist() for each in torch.load(tmp_path / "two_device_0.bin")] == [[12, 12], [-12, -12]]
    with pytest.raises(ValueError, match="one device"):
        torch_npu.save_npugraph_tensor([x, x.cpu()])


def test_the_vendors_entrances_to_npugraph_ex():
    def scaled(x):
        with npu.npugraph_ex.scope.limit_core_num(4, 5), npu.npugraph_ex.scope.deterministic(1):
            return x * 2

    def own_back_end(module, inputs):
        return npu.npugraph_ex.compile_fx(module, inputs, {"clone_input": False})

    x = torch.arange(3.0, device="npu")
    npu.npugraph_ex.register_replacement(torch.neg, torch.neg, [x])
    assert npu.npugraph_ex.inference.cache_compile(scaled, dynamic=False)(x).tolist() == [0, 2, 4]
    assert torch.compile(lambda x: x + 1, backend=own_back_end)(x).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="no option"):
        npu.npugraph_ex.compile_fx(None, options={"speed": 11})
    with pytest.raises(ValueError, match="whole number"):
        npu.npugraph_ex.scope.limit_core_num(-1, 2)
