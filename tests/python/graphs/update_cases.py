"""Task groups, updates and external events. test_updates.py runs these in each mode of the device."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_npu
from torch_npu import npu

HEADS, WIDTH, BLOCK = 2, 64, 128
weak = torch_npu._C._weak_ref_tensor


def marked(call):
    """Captures the call as serving engines do, and returns what its update needs."""
    stream, event = npu.current_stream(), npu.ExternalEvent()
    event.wait(stream)
    event.reset(stream)
    npu.graph_task_group_begin(stream)
    call()
    return npu.graph_task_group_end(stream), event


def update(stream, mark, call):
    handle, event = mark
    with npu.stream(stream):
        npu.graph_task_update_begin(stream, handle)
        call()
        assert not npu.is_current_stream_capturing()
        npu.graph_task_update_end(stream)
        event.record(stream)


class Decoder:
    """Two layers of paged attention, for two sequences of one block each."""

    def __init__(self):
        self.query = torch.randn(2, HEADS, WIDTH).half().npu()
        self.cache = torch.randn(2, BLOCK, HEADS * WIDTH).half().npu()
        self.table = torch.tensor([[1], [0]], dtype=torch.int32).npu()

    def options(self, lengths):
        given = {"num_heads": HEADS, "input_layout": "TND", "scale": WIDTH**-0.5, "block_size": BLOCK}
        return given | {
            "block_table": self.table,
            "actual_seq_lengths": [1, 2],
            "actual_seq_lengths_kv": lengths,
        }

    def attend_into(self, query, outputs, lengths):
        attend = torch_npu.npu_fused_infer_attention_score.out
        attend(query, self.cache, self.cache, **self.options(lengths), out=outputs)

    def expected(self, lengths):
        x = self.query.cpu().double()
        blocks = self.cache.cpu().double().unflatten(2, (HEADS, WIDTH)).transpose(1, 2).flip(0)
        keys = [block[:, :length] for block, length in zip(blocks, lengths, strict=True)]
        for _ in range(2):
            x = (
                torch.stack(
                    [
                        F.scaled_dot_product_attention(q[:, None], k, k)[:, 0]
                        for q, k in zip(x, keys, strict=True)
                    ]
                )
                * 2
            )
        return x

    def check(self, result, lengths):
        assert_close(result.cpu().double(), self.expected(lengths), atol=0.03, rtol=0.03)


def lengths_of_steps():
    draw = random.Random(0)
    return [[draw.randint(1, BLOCK) for _ in range(2)] for _ in range(3)]


def replay_goes_before_or_after_its_update():
    decoder, graph, side, layers = Decoder(), npu.NPUGraph(), npu.Stream(), []
    with npu.graph(graph):
        x = decoder.query
        for _ in range(2):
            outputs = [torch.empty_like(x), x.new_empty(1)]
            mark = marked(lambda x=x, outputs=outputs: decoder.attend_into(x, outputs, [1, 1]))
            layers.append((mark, weak(x), list(map(weak, outputs))))
            x = outputs[0] * 2
        del outputs
    for step, lengths in enumerate(lengths_of_steps()):
        decoder.query.normal_()
        side.wait_stream(npu.current_stream())
        if step != 1:
            graph.replay()
        for mark, query, outputs in layers:
            update(side, mark, lambda q=query, out=outputs, n=lengths: decoder.attend_into(q, out, n))
        if step == 1:
            graph.replay()
        decoder.check(x, lengths)


def automatic_groups_take_new_lengths():
    decoder, graph = Decoder(), npu.NPUGraph()
    with npu.graph(graph, auto_dispatch_capture=True):
        x = decoder.query
        for _ in range(2):
            attend = torch_npu.npu_fused_infer_attention_score
            x = attend(x, decoder.cache, decoder.cache, **decoder.options([1, 1]))[0] * 2
    with pytest.raises(RuntimeError, match="2 operators to update, and cpu_update_input has 3"):
        graph.update([{}] * 3)
    with pytest.raises(RuntimeError, match="ERR01"):
        graph.update([{"actual_seq_lengths_kv": [1, 2, 3, 4, BLOCK * 9], "actual_seq_lengths": [5]}])
    for count, lengths in enumerate(lengths_of_steps()):
        graph.replay()
        graph.update(cpu_update_input=[{"actual_seq_lengths_kv": lengths, "other": 0}] * (1 + count % 2))
        decoder.check(x, lengths)
    graph.update([{}])
    graph.replay()
    decoder.check(x, lengths)


def an_update_runs_nothing_and_lasts():
    x, first, second = (torch.full((9000,), value, device="npu") for value in (1.0, 0.0, 0.0))
    graph, stream = npu.NPUGraph(), npu.Stream()
    with npu.graph(graph, stream=stream):
        npu.graph_task_group_begin(stream)
        first.add_(x)
        handle = npu.graph_task_group_end(stream)
    graph.replay()
    here = npu.current_stream()
    npu.graph_task_update_begin(here, handle)
    second.add_(x, alpha=5)
    npu.graph_task_update_end(here)
    assert (first.unique().item(), second.unique().item()) == (1, 0)
    graph.replay()
    graph.replay()
    assert (first.unique().item(), second.unique().item()) == (1, 10)


def a_late_record_orders_what_came_before_it():
    source, graph, event = torch.zeros(9000, device="npu"), npu.NPUGraph(), npu.ExternalEvent()
    side, third = npu.Stream(), npu.Stream()
    with npu.graph(graph):
        event.wait()
        result = source + 1
    for value in range(3):
        npu.synchronize()
        graph.replay()
        replayed = npu.current_stream().record_event()
        with npu.stream(side):
            source.fill_(value)
            event.record()
        with npu.stream(third):
            replayed.wait()
            assert (result + source).unique().item() == 2 * value + 1


def a_graph_releases_a_stream_that_waits_for_it():
    result, graph, done = torch.zeros(9000, device="npu"), npu.NPUGraph(), npu.ExternalEvent()
    side = npu.Stream()
    with npu.graph(graph):
        result.add_(1)
        done.record()
    done.wait(side)
    graph.replay()
    with npu.stream(side):
        assert result.unique().item() == 1


def a_record_that_never_comes_is_an_error():
    graph, events = npu.NPUGraph(), [npu.ExternalEvent() for _ in range(300)]
    os.environ["HCCL_EVENT_TIMEOUT"] = "0.2"
    with npu.graph(graph):
        for event in events:
            event.wait()
    del os.environ["HCCL_EVENT_TIMEOUT"]
    graph.replay()
    with pytest.raises(RuntimeError, match=r"no record\(\) of this ExternalEvent came"):
        npu.synchronize()


CASES = [
    replay_goes_before_or_after_its_update,
    automatic_groups_take_new_lengths,
    an_update_runs_nothing_and_lasts,
    a_late_record_orders_what_came_before_it,
    a_graph_releases_a_stream_that_waits_for_it,
    a_record_that_never_comes_is_an_error,
]

if __name__ == "__main__":
    for case in CASES:
        case()
