"""The loss that trains the lightning indexer, with its gradients."""

import itertools

import pytest
import torch

import torch_npu
from fused.checking import assert_near, in_float64, leaf, on_npu


def divergence(q, k, index_q, index_k, weights, hidden):
    """Of one sequence. Also gives the statistics of both softmaxes, with the heads first."""
    scores = (
        torch.einsum("ind,jnd->nij", q, k.expand(-1, q.shape[1], -1)).mul(0.3).masked_fill(hidden, -torch.inf)
    )
    index = torch.einsum("in,inj->ij", weights, (index_q @ index_k[:, 0].T).relu()).masked_fill(
        hidden, -torch.inf
    )
    wanted = scores.softmax(-1).mean(0)[~hidden]
    loss = (wanted * (wanted.log() - index.log_softmax(-1)[~hidden])).sum()
    pairs = [(x.amax(-1), (x - x.amax(-1, keepdim=True)).exp().sum(-1)) for x in (scores, index[None])]
    return loss, *(x.detach().float() for x in itertools.chain(*pairs))


@pytest.mark.parametrize("layout", ["BSND", "TND"])
@pytest.mark.parametrize("sparse", [False, True])
def test_the_loss_and_its_gradients(layout, sparse):
    queries, keys = ([70, 3], [75, 9]) if layout == "TND" else ([70, 70], [75, 75])
    rows, columns, key_heads = sum(queries), sum(keys), 1 if sparse else 2
    q, k = torch.randn(rows, 2, 12).half(), torch.randn(columns, key_heads, 12).half()
    index = [(torch.randn(shape) / 2).half().requires_grad_() for shape in [(rows, 3, 8), (columns, 1, 8)]]
    index.append(leaf(rows, 3))
    chosen = torch.stack([torch.zeros(rows), torch.randint(1, 9, (rows,)), -torch.ones(rows)], 1).int()

    wide, results = in_float64([q, k, *index]), []
    parts = [
        x.split(sizes) for x, sizes in zip([*wide, chosen], [queries, keys] * 2 + [queries] * 2, strict=True)
    ]
    for *own, picked in zip(*parts, strict=True):
        count, places = len(picked), torch.arange(len(own[1]))
        hidden = places > torch.arange(count)[:, None] + len(places) - count
        results.append(divergence(*own, hidden | (picked[..., None] != places).all(1) & sparse))
    losses, *statistics = zip(*results, strict=True)
    statistics = [torch.cat(x, 1) if layout == "TND" else torch.stack(x) for x in statistics]
    statistics[:2] = [x.unflatten(-2, (key_heads, -1)).mT for x in statistics[:2]]

    def arranged(*tensors):
        return on_npu([x.detach() if layout == "TND" else x.detach().unflatten(0, (2, -1)) for x in tensors])

    options = {"layout": layout, "pre_tokens": 2}
    if layout == "TND":
        options |= {"actual_seq_qlen": [70, 73], "actual_seq_klen": [75, 84]}
    given = arranged(q[..., :8], k[..., :8], *index)
    rope = dict(zip(("query_rope", "key_rope"), arranged(q[..., 8:], k[..., 8:]), strict=True))
    if sparse:
        given += arranged(chosen[:, None]) + on_npu(statistics[:2])
        found = torch_npu.npu_sparse_lightning_indexer_grad_kl_loss(*given, 0.3, **rope, **options)
    else:
        own = torch_npu.npu_dense_lightning_indexer_softmax_lse(*given[2:], **options)
        for actual, wanted in zip(own, statistics[2:], strict=True):
            assert_near(actual, wanted)
        given += [*on_npu(statistics[:2]), *own]
        found = torch_npu.npu_dense_lightning_indexer_grad_kl_loss(*given, 0.3, **rope, **options)
    for actual, wanted in zip(found, [*torch.autograd.grad(sum(losses), wide[2:]), sum(losses)], strict=True):
        assert_near(actual.view(wanted.shape), wanted, torch.float16)
