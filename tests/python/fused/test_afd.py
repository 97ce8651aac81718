"""Attention-FFN disaggregation, against the layout and the rules that the vendor's kernels follow."""

import struct

import pytest
import torch
import torch.distributed as dist

import torch_npu
from distributed.ranks import Ranks, join
from support import ANYPU, ROOT, blocked_stream, run, run_on
from torch_npu import _afd

pytestmark = pytest.mark.host_only("a context holds raw addresses")
SESSIONS, BATCHES, TOKENS, COPIES, EXPERTS, WIDTH, SLOT = 2, 3, 4, 3, 5, 256, 512
RECORD = 2 + TOKENS * COPIES
FFN, ATTENTION = 0, 1
FLAG_BYTES = 512


class Side:
    def __init__(self, mode, window=None, sessions=SESSIONS):
        self.window = torch.empty(1 << 16, dtype=torch.int8, device="npu") if window is None else window
        sizes = sessions, BATCHES, TOKENS, COPIES, EXPERTS, SLOT, SLOT
        self.holder = _afd.create_schedule_context_holder(
            mode, *sizes, *[self.window.data_ptr(), 1 << 16] * 2
        )
        self.context = self.holder.get_schedule_context_tensor()
        shape = (sessions, BATCHES, RECORD) if mode == FFN else (BATCHES, TOKENS, COPIES)
        self.info = self.window[: 4 * torch.Size(shape).numel()].view(torch.int32).view(shape)
        shape = (sessions,) * (mode == FFN) + (BATCHES, TOKENS, COPIES, SLOT)
        self.slots = self.window[FLAG_BYTES : FLAG_BYTES + torch.Size(shape).numel()].view(shape)

    def field(self, offset, kind="I", context=None):
        raw = (self.context if context is None else context).cpu().numpy().tobytes()
        return struct.unpack_from(f"<{kind}", raw, offset)

    def taken(self):
        """The sessions and micro batches that the scheduler took, by way of their first tokens."""
        _, _, sessions, batches, tokens, copies, _, count = self.batch()
        first = (tokens + copies == 0)[: count.item()]
        return torch.stack([sessions, batches], 1)[: count.item()][first].tolist()

    def batch(self, **options):
        return torch_npu.npu_ffn_worker_batching(
            self.context, EXPERTS, [SESSIONS, TOKENS, COPIES, WIDTH], **options
        )


def test_the_context_has_the_vendors_layout():
    ffn, attention = Side(FFN), Side(ATTENTION)
    assert ffn.context.shape == (1024,) and ffn.context.dtype == torch.int8
    for mode, side in enumerate((ffn, attention)):
        start, flags = side.window.data_ptr(), 4 * side.info.numel()
        assert side.field(0, "7Ii") == (SESSIONS, BATCHES, TOKENS, COPIES, EXPERTS, SLOT, SLOT, mode)
        assert side.field(128) == (1,) and not any(side.field(32, "96B") + side.field(580, "444B"))
        assert side.field(256 if mode else 384, "4Q") == (start, flags, start + 512, (1 << 16) - 512)
    lists = ffn.field(512, "8Q")
    assert [each - lists[0] for each in lists[::2]] == [0, 512, 1024, 1536] and lists[1::2] == (8, 8, 8, 96)
    assert attention.field(288) == (BATCHES - 1,) and not attention.info.any()
    assert not ffn.info[..., :2].any() and ffn.info[..., 2:].eq(2**31 - 1).all()
    assert attention.holder.get_schedule_context_info().endswith(
        "token_data_buf_size=65024, micro_batch_id=2;"
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"session_num": 0}, "no count can be 0"),
        ({"attn_to_ffn_token_size": 100}, "multiples of 512"),
        ({"schedule_mode": 2}, "0 or 1"),
        ({"ffn_window_size": 512}, "flags alone"),
        ({"ffn_window": 4096}, "no live tensor"),
        (dict.fromkeys(["session_num", "micro_batch_num", "micro_batch_size"], 2**32 - 1), "more bytes"),
    ],
)
def test_the_holder_checks_its_arguments(change, reason):
    window = torch.empty(4096, dtype=torch.int8, device="npu")
    counts = ["session_num", "micro_batch_num", "micro_batch_size", "selected_expert_num", "expert_num"]
    given = dict.fromkeys(counts, 1) | {"attn_to_ffn_token_size": 512, "ffn_to_attn_token_size": 512}
    given |= {"schedule_mode": FFN, "ffn_window": window.data_ptr(), "ffn_window_size": 4096}
    with pytest.raises(RuntimeError, match=f"init return 1.*{reason}"):
        _afd.create_schedule_context_holder(**given | change)


def test_attention_takes_the_micro_batches_in_turn():
    side = Side(ATTENTION)
    side.info.fill_(1)
    copy = _afd.attention_worker_scheduler(side.context)
    assert side.field(288) == (2,) and side.field(288, context=copy) == (0,)
    assert side.info.flatten(1).any(1).tolist() == [False, True, True]
    side.info.fill_(1)
    for turn in range(BATCHES):
        assert _afd.attention_worker_scheduler_(side.context) is side.context and side.field(288) == (turn,)
    assert not side.info.any()


def test_the_ffn_scheduler_takes_whole_groups():
    side = Side(FFN)
    side.info.fill_(1)
    _afd.ffn_worker_scheduler_(side.context, sync_group_size=2)
    assert side.taken() == [[0, 0], [1, 0]] and side.field(416, "Q") == (1,)
    assert side.info[:, 0].tolist() == [[0, 1] + [0x7F7F7F7F] * (RECORD - 2)] * 2

    side.info[:, :, 0] = torch.tensor([[0, 0, 1], [0, 1, 1]]).npu()
    _afd.ffn_worker_scheduler_(side.context)
    assert side.taken() == [[0, 2], [1, 1]] and side.field(416, "Q") == (1,)
    assert side.info[:, :, 0].tolist() == [[0, 0, 0], [0, 0, 1]]


def wait_and_release():
    for mode, scheduler in enumerate((_afd.ffn_worker_scheduler_, _afd.attention_worker_scheduler_)):
        for stops in (False, True):
            side, waiting = Side(mode), torch.npu.Stream()
            with torch.npu.stream(waiting):
                scheduler(side.context)
            assert torch.ones(2).npu().sum().item() == 2 and not waiting.query()
            side.holder.stop_schedule() if stops else side.info.fill_(1)
            waiting.synchronize()
            assert (side.field(288) == (2,) if mode else side.field(576) == (0,)) == stops


def test_a_waiting_scheduler_leaves_other_streams_running():
    wait_and_release()


@pytest.mark.parametrize(
    "way", [["--sanitize"], ["--shuffle", "3"], []], ids=["sanitizer", "shuffled", "blocking"]
)
def test_waiting_under_each_option(way):
    code = "from fused import test_afd; test_afd.wait_and_release()"
    run_on(code, *way, cwd=ROOT / "tests/python", ASCEND_LAUNCH_BLOCKING="0" if way else "1")


def test_a_wait_ends_by_ctrl_c_by_its_time_limit_and_at_exit():
    code = """
        import os, signal, threading, pytest, torch
        from fused.test_afd import Side, _afd
        side = Side(1)
        os.environ["HCCL_EXEC_TIMEOUT"] = "0.1"
        with pytest.raises(RuntimeError, match="a card would hang"):
            _afd.attention_worker_scheduler_(side.context)
            torch.npu.synchronize()
        del os.environ["HCCL_EXEC_TIMEOUT"]
        _afd.attention_worker_scheduler_(Side(1, side.window).context)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            torch.npu.synchronize()
    """
    run_on(code, cwd=ROOT / "tests/python")


def test_a_scheduler_in_a_graph():
    side, graph = Side(ATTENTION), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        _afd.attention_worker_scheduler_(side.context)
    side.info.fill_(1)
    for turn in range(2):
        graph.replay()
        assert side.field(288) == (turn,)


def test_a_window_must_be_alive_at_the_call():
    side = Side(ATTENTION)
    side.info.fill_(1)
    with blocked_stream():
        _afd.attention_worker_scheduler_(side.context)
        del side.window, side.info, side.slots
    assert side.field(288) == (0,)
    with pytest.raises(RuntimeError, match=r"token_info_buf is 0x.*no live tensor"):
        _afd.attention_worker_scheduler_(side.context)
        torch.npu.synchronize()


@pytest.mark.parametrize("waits", [0, 1])
@pytest.mark.parametrize("kind", [0, 1, 2])
def test_batching_sorts_the_tokens_by_expert(kind, waits):
    torch.manual_seed(kind)
    side, dtype, width = Side(FFN), (torch.float16, torch.bfloat16, torch.int8)[kind], WIDTH
    slots = torch.randint(0, 60, side.slots.shape, dtype=torch.int8)
    experts = torch.tensor([0, 1, 3, 4, 2**31 - 1])[torch.randint(5, (SESSIONS, TOKENS, COPIES))]
    side.slots.copy_(slots)
    side.info[:, 0] = torch.cat([torch.ones(SESSIONS, 2), experts.flatten(1).double()], 1).int().npu()
    if not waits:
        _afd.ffn_worker_scheduler_(side.context, sync_group_size=SESSIONS)
    y, groups, *places, scales, count = (
        each.cpu() for each in side.batch(token_dtype=kind, need_schedule=waits)
    )

    rows = sorted((experts[tuple(place)].item(), *place) for place in (experts < EXPERTS).nonzero().tolist())
    assert count.item() == len(rows) and not side.info[..., 0].any() and side.field(416, "Q") == (1,)
    assert torch.stack(places, 1)[: len(rows)].tolist() == [[s, 0, t, k] for _, s, t, k in rows]
    assert groups.tolist() == [[e, experts.eq(e).sum().item()] for e in (0, 1, 3, 4)] + [[0, 0]]
    expected = torch.stack([slots[s, 0, t, k] for _, s, t, k in rows])
    assert y[: len(rows)].equal(expected.view(dtype)[:, :width])
    if kind == 2:
        assert scales[: len(rows)].equal(expected.view(torch.float32)[:, width // 4])


@pytest.mark.parametrize(("kind", "waits"), [(0, 0), (1, 1)])
def test_combining_weighs_the_answers(kind, waits):
    side, dtype = Side(ATTENTION), (torch.float16, torch.bfloat16)[kind]
    answers, weights = torch.randn(BATCHES, TOKENS, COPIES, WIDTH).to(dtype), torch.rand(TOKENS, COPIES - 1)
    side.slots.view(dtype).copy_(answers)
    side.info.fill_(1)
    options = {"token_dtype": kind, "need_schedule": waits}
    layer = torch.tensor([4], dtype=torch.int32).npu()
    y, layer = torch_npu.npu_attention_worker_combine(side.context, weights.npu(), layer, WIDTH, **options)
    own = answers[0 if waits else BATCHES - 1].double()
    expected = torch.einsum("tk,tkw->tw", weights.double(), own[:, :-1]) + own[:, -1]
    torch.testing.assert_close(y.cpu(), expected.to(dtype))
    assert layer.item() == 5 and side.info[0].any().item() != waits


def send_quantized_tokens():
    """Ranks 0 and 1 hold experts. Rank 2 sends three of its four tokens, and none to rank 1."""
    rank, backend = dist.get_rank(), dist.group.WORLD._get_backend(torch.device("npu"))
    backend._window_register_and_exchange(1 << 16, [0, 1] if rank == 2 else [2])
    side = Side(int(rank == 2), backend._get_window_mem(), sessions=1)
    torch.manual_seed(0)
    x, smooth = torch.randn(1, TOKENS, WIDTH).half(), torch.rand(1, EXPERTS, WIDTH) + 0.5
    chosen = torch.tensor([[[0, 2], [2, 1], [1, 0], [3, 0]]]).int()
    table = torch.tensor([[[1, int(expert == 3), 10 + expert] for expert in range(EXPERTS)]]).int()
    dist.barrier()
    if rank == 2:
        ids = [torch.tensor([value]).int().npu() for value in (0, 1, 0)]
        shapes = [1, BATCHES, RECORD], [1, BATCHES, TOKENS, COPIES, SLOT], [BATCHES, TOKENS, COPIES]
        given = x.npu(), *ids, chosen.npu(), table.npu(), backend.get_hccl_comm_name(rank), 3, *shapes, 4
        options = {"scales": smooth.npu(), "active_mask": torch.arange(4)[None].npu() < 3}
        torch_npu.npu_attention_to_ffn(*given, quant_mode=2, sync_flag=1, **options)
        assert side.info[1].tolist() == [[0] * 3] * 3 + [[1] * 3]
    dist.barrier()
    if rank < 2:
        assert side.info[0, :, 0].tolist() == [0, 1 - rank, 0]
    if rank == 0:
        experts = torch.cat([chosen[0, :3], torch.full((3, 1), 4)], 1)
        assert side.info[0, 1, 2:11].tolist() == (10 + experts).flatten().tolist()
        slots = side.slots[0, 1, :3].cpu()
        scale, expected = (
            slots.view(torch.float32)[..., WIDTH // 4, None],
            x[0, :3, None] * smooth[0, experts],
        )
        assert ((slots[..., :WIDTH] * scale - expected).abs() <= 0.501 * scale).all()
        torch.testing.assert_close(127 * scale, expected.abs().amax(-1, keepdim=True))


def test_quantized_tokens_go_only_where_they_are_wanted(tmp_path):
    with Ranks(3, npu={}) as ranks:
        ranks.run(join, "hccl", tmp_path)
        ranks.run(send_quantized_tokens)


def test_the_manuals_sizes_are_a_doubt():
    code = """
        import pytest, torch, torch_npu, torch.distributed as dist
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
        backend = dist.group.WORLD._get_backend(torch.device("npu"))
        zero, table = torch.zeros(1).int().npu(), torch.tensor([[[1, 0, 0]]]).int().npu()
        def send(width):
            x, shapes = torch.ones(1, 1, width).half().npu(), ([1, 1, 3], [1, 1, 1, 1, width], [1, 1, 1])
            group = backend.get_hccl_comm_name(0)
            torch_npu.npu_attention_to_ffn(x, zero, zero, zero, zero[None, None], table, group, 1, *shapes, 1)
        with pytest.raises(RuntimeError, match="no window"):
            send(1024)
        backend._window_register_and_exchange(4096, [])
        backend._get_window_mem().zero_()
        with pytest.raises(RuntimeError, match="a width from 1,024"):
            send(512)
        send(1024)
        assert backend._get_window_mem()[512:2560].view(torch.half).eq(1).all()
    """
    run_on(code, "--fail-on", "doubtful")


def test_the_example_matches_one_device():
    checks = (
        "--sanitize",
        "--fail-on",
        "refused,doubtful",
        "--expect",
        "npu_attention_to_ffn,npu_ffn_to_attention",
    )
    example = ROOT / "examples/attention_and_experts_apart.py"
    assert "match one device" in run(ANYPU, "run", "--chip", "A3", "--nproc", 2, *checks, example).stdout
