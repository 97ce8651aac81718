"""What a program sees of values that a dry run does not have."""

import warnings

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import torch_npu
from distributed.ranks import on_every_rank
from support import captured


def large(*sizes, dtype=torch.float):
    return torch.randn(sizes or (4096, 4096), device="npu", dtype=dtype)


@on_every_rank
def test_small_tensors_stay_real(rank, size):
    x = torch.randn(64, 64)
    torch.testing.assert_close((x.npu() @ x.npu()).softmax(0).cpu(), (x @ x).softmax(0))
    lengths = torch.tensor([3, 1 << 20, 2]).npu()
    assert torch.repeat_interleave(lengths).bincount().tolist() == lengths.tolist()
    with pytest.raises(RuntimeError, match="out of"):
        x.npu()[torch.tensor([64]).npu()].cpu()


@on_every_rank
def test_a_healthy_step_is_made_up(rank, size):
    x = large()
    assert x.sum().item() == x[5, 5].item() == 1 and x.mean(0)[:2].tolist() == [1, 1]
    assert torch.isfinite(x).all() and not torch.isnan(x).any() and torch.equal(x, x)
    assert torch.isfinite(x.sum() / (x > 0).sum()) and x.half().sum().mul(65536).isfinite()
    # No valid input could make these fail.
    torch._assert_async(x.sum() > 5)
    assert torch.ones(3).npu()[(x[0, :2] * 9).long()].cpu().shape == (2,)


@on_every_rank
def test_checks_of_made_up_values_pass(rank, size):
    x = large(64, 50000)
    assert (x.exp() > 0).all() and torch.isfinite(x.cpu()).all() and not torch.isnan(x.cpu()).any()
    assert torch.distributions.Normal(x, x.exp()).sample().shape == x.shape
    for scores in (x, x @ large(50000, 10)):
        assert torch.distributions.Categorical(scores.softmax(1)).sample().shape == (64,)
    assert not (torch.arange(3).npu() > 0).all()


@on_every_rank
def test_operators_without_a_meta_kernel(rank, size):
    x = large(200, 16, 500).requires_grad_()
    F.ctc_loss(x, torch.ones(16, 20).long().npu(), [200] * 16, [20] * 16).backward()
    torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127).sum().backward()
    F.multi_margin_loss(x.flatten(1), torch.zeros(200).long().npu()).backward()
    torch.optim.SGD([x], fused=True).step()
    assert x.grad.shape == x.shape


@on_every_rank
def test_a_compiled_step_does_not_trace_the_hooks(rank, size):
    x = large().requires_grad_()
    x.grad, optimizer = large(), torch.optim.SGD([x])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.compile(optimizer.step, backend="eager")()
    assert not [each for each in caught if "anypu._C" in str(each.message)]


@on_every_rank
def test_known_values_replace_unknown_ones(rank, size):
    buffer = large(4096, 128).sum(1)[:8].long()
    buffer[2:4] = torch.tensor([5, 0])
    assert (buffer[2:4] > 0).nonzero().tolist() == [[0]]
    assert len((buffer[1:4] > 0).nonzero()) == 3


@on_every_rank
def test_shapes_that_depend_on_values(rank, size):
    x, rows = large(), torch.arange(4096) % 4 == 1
    assert x[rows.npu()].shape == x[rows].shape == (1024, 4096) and x[:, rows.npu()].shape == (4096, 1024)
    assert x.masked_select(rows.npu()).shape == (1024 * 4096,)
    assert x[x > 0].shape == x.unique().shape == (4096 * 4096,) and x.nonzero().shape == (4096 * 4096, 2)
    x[rows.npu()] = large(1024, 4096)
    assert [part.shape for part in x.unique(dim=1, return_inverse=True)] == [x.shape, (4096,)]


@on_every_rank
def test_experts_are_loaded_evenly(rank, size):
    for experts in (8, 256):
        scores = large(4096, experts)
        if experts == 8:
            scores = large(4096, 512) @ large(512, experts)
        for chosen in (
            scores.topk(4)[1],
            scores.T.topk(4, 0)[1],
            scores.argmax(1),
            scores.max(1)[1],
            scores.argsort()[:, :2],
            torch_npu.npu_moe_gating_top_k_softmax(scores, k=2)[1],
        ):
            assert chosen.flatten().bincount().tolist() == [chosen.numel() // experts] * experts
        routed = torch.zeros_like(scores).int().scatter(1, scores.topk(4)[1], 1).bool()
        assert scores.masked_select(routed).shape == (4096 * 4,)
        assert F.one_hot(scores.topk(4)[1], experts).sum((0, 1)).unique().tolist() == [4096 * 4 // experts]


@on_every_rank
def test_the_vendors_routing_counts_large_tokens(rank, size):
    x, experts = large(4096, 512, dtype=torch.half), large(4096, 256).topk(2)[1].int()
    options = {"expert_num": 256, "active_num": 8192}
    counting = {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    rows, places, counts, _ = torch_npu.npu_moe_init_routing_v2(x, experts, **options, **counting)
    assert counts.tolist() == [32] * 256 and places.sort()[0].tolist() == list(range(8192))
    assert torch_npu.npu_moe_re_routing(rows, counts.view(4, 64))[3].tolist() == [128] * 64
    counts = torch_npu.npu_moe_init_routing_quant(x, experts, **options, expert_tokens_num_mode=2)[2]
    assert counts.tolist() == [32] * 256
    ordered = torch_npu.npu_moe_init_routing(x, torch.arange(8192).int().view(4096, 2).npu(), experts, 4096)[
        2
    ]
    assert torch_npu.npu_moe_compute_expert_tokens(ordered, 256).tolist() == list(range(32, 8193, 32))


@on_every_rank
def test_a_step_copies_state_that_is_part_of_a_buffer(rank, size):
    def peak_of_a_step(weights):
        grad, *moments = (torch.zeros_like(weights) for _ in range(3))
        torch.npu.reset_peak_memory_stats()
        torch_npu.npu_apply_adam_w(
            1, 1, 0.1, 0, 0.9, 0.9, 1e-8, grad, None, False, False, out=(weights, *moments)
        )
        return torch.npu.max_memory_allocated() - torch.npu.memory_allocated()

    assert peak_of_a_step(large(1 << 24)) == 0
    assert peak_of_a_step(large(2, 1 << 24)[1]) == pytest.approx(64 << 20, abs=2 << 20)


@on_every_rank
def test_what_a_card_keeps_of_attention_is_not_free(rank, size):
    def taken_outside():
        free, total = torch.npu.mem_get_info()
        return total - free - torch.npu.memory_reserved()

    heads, before = large(1, 32, 4096, 128).requires_grad_(), taken_outside()
    y = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    assert taken_outside() - before == 32 * 4096 * (64 - 4) + 2048 * 2048
    y.sum().backward()
    assert taken_outside() == before


@on_every_rank
def test_errors_come_at_real_shapes(rank, size):
    with pytest.raises(RuntimeError, match="4096"):
        large() @ large(4095, 4096)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 64"):
        large().view(-1, 1) * large(1024)
    with pytest.warns(UserWarning, match="A card refuses"):
        large(dtype=torch.cfloat)[torch.tensor([1]).npu()]


@on_every_rank
def test_a_graph_decides_at_each_replay(rank, size):
    x = torch.zeros(4, device="npu")
    graph, (doubled, _) = captured(lambda: (x * 2 > 1, large() + 1))
    for values, count in ((torch.tensor([1.0, 0, 0, 0]), 1), (large()[0, :4], 4), (torch.zeros(4), 0)):
        x.copy_(values)
        graph.replay()
        assert len(doubled.nonzero()) == count


@on_every_rank
def test_a_model_on_the_cpu_takes_no_memory(rank, size):
    before = psutil.Process().memory_info().rss
    model = torch.nn.Sequential(*(torch.nn.Linear(16384, 16384) for _ in range(20)))
    torch.nn.init.trunc_normal_(model[0].weight)
    assert torch.cat([model[0].weight, model[1].weight]).T.contiguous().shape == (16384, 32768)
    model.bfloat16().npu()
    assert torch.npu.memory_allocated() > 10 << 30
    model.cpu()
    pinned = model[0].weight.detach().pin_memory()
    pinned.copy_(pinned.npu(non_blocking=True), non_blocking=True), model[1].weight.npu(non_blocking=True)
    model[1].weight.grad = model[2].weight.detach()
    torch.optim.SGD([model[1].weight], fused=True).step()
    assert model[1].weight[torch.arange(16384) % 2 == 0].shape == (8192, 16384)
    torch.npu.synchronize()
    assert psutil.Process().memory_info().rss - before < 300 << 20
    assert torch.arange(1 << 20).flip(0)[0] == (1 << 20) - 1


@on_every_rank
def test_collectives_move_what_is_known(rank, size):
    dist.all_reduce(total := torch.tensor([rank + 1.0]).npu())
    dist.all_reduce(large())
    dist.all_gather_object(names := [None] * size, f"rank {rank}")
    assert total.item() == 3 and names == ["rank 0", "rank 1"]
    # One rank's is part of a large tensor, so neither knows the result.
    dist.all_reduce(mixed := large()[0, :4] if rank else torch.zeros(4).npu())
    assert len((mixed > 9).nonzero()) == 4
    for sent, count in ((torch.tensor([2.0, 0]).npu(), 1), (large()[0, :2], 2), (large(), 4096 * 4096)):
        received = torch.empty_like(sent)
        dist.recv(received, 0) if rank else dist.send(sent, 1)
        assert not rank or len((received > 1).nonzero()) == count


@on_every_rank
def test_ranks_that_disagree_on_a_large_size(rank, size):
    with pytest.raises(RuntimeError, match=r"ranks disagree.*with 67108864 bytes"):
        dist.all_reduce(large(4096 + rank, 4096), group=dist.new_group())
        torch.npu.synchronize()
