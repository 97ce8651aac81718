"""The gradients of sparse attention and its indexer, against autograd in float64."""

import pytest
import torch

import torch_npu
from fused.test_latent import Batch, future

pytestmark = [pytest.mark.parametrize("layout", ["TND", "BSND"]), pytest.mark.parametrize("mode", [0, 3])]


def leaves(lengths, *shape):
    return [torch.randn(n, *shape).half().double().requires_grad_() for n in lengths]


def on_device(batch, parts):
    return batch.packed([x.detach() for x in parts], batch.query_layout).half().npu().requires_grad_()


def assert_gradients(batch, given, exact):
    for found, parts in zip(given, exact, strict=True):
        expected = batch.packed([x.grad for x in parts], batch.query_layout)
        torch.testing.assert_close(found.grad.cpu().double(), expected, atol=0.02, rtol=0.005)


@pytest.mark.parametrize(("run", "rope"), [(1, 4), (4, 0)])
def test_attention(layout, mode, run, rope):
    torch.manual_seed(0)
    batch = Batch((layout, layout))
    exact = [leaves(batch.queries, 2, 8), leaves(batch.keys, 1, 8), leaves(batch.keys, 1, 8)]
    exact += [leaves(batch.queries, 2, rope), leaves(batch.keys, 1, rope)] if rope else []
    picked = [
        torch.stack([torch.zeros(m), torch.randint(1, n // run, (m,)), -torch.ones(m)], 1).int()[:, None]
        for m, n in zip(batch.queries, batch.keys, strict=True)
    ]
    given, grads = [on_device(batch, parts) for parts in exact], leaves(batch.queries, 2, 8)
    options = batch.options("kv") | dict(zip(("query_rope", "key_rope"), given[3:], strict=False))
    options |= {"sparse_block_size": run, "sparse_mode": mode, "attention_mode": 2}
    arguments = *given[:3], batch.as_query(picked), 0.3
    output = torch_npu.npu_sparse_flash_attention(*arguments, **options, return_softmax_lse=True)[0]
    output.backward(on_device(batch, grads))

    for own, grad, found, query, key, value, *tails in zip(
        picked, grads, batch.results(output), *exact, strict=True
    ):
        scores = torch.einsum("ihd,jd->hij", query, key[:, 0])
        if tails:
            scores = scores + torch.einsum("ihd,jd->hij", tails[0], tails[1][:, 0])
        hidden = (torch.arange(len(key))[:, None] // run != own).all(2) | future(mode, len(query), len(key))
        expected = ((0.3 * scores).masked_fill(hidden, -torch.inf).softmax(2) @ value[:, 0]).transpose(0, 1)
        torch.testing.assert_close(found.double(), expected, atol=0.005, rtol=0.005)
        expected.backward(grad)
    assert_gradients(batch, given, exact)
    with pytest.raises(RuntimeError, match="needs return_softmax_lse=True"):
        torch_npu.npu_sparse_flash_attention(*arguments, **options)[0].sum().backward()


def test_indexer(layout, mode):
    torch.manual_seed(0)
    batch = Batch((layout, layout))
    exact = [leaves(batch.queries, 3, 8), leaves(batch.keys, 1, 8), leaves(batch.queries, 3)]
    given, grads = [on_device(batch, parts) for parts in exact], leaves(batch.queries, 1, 12)
    options = batch.options("key") | {"sparse_count": 12, "sparse_mode": mode, "return_value": True}
    indices, best = torch_npu.npu_lightning_indexer(*given, **options)
    best.backward(on_device(batch, grads))

    for places, grad, query, key, weights in zip(batch.results(indices), grads, *exact, strict=True):
        scores = torch.einsum("ih,ihj->ij", weights, (query @ key[:, 0].T).relu())
        scores.gather(1, places[:, 0].clamp_min(0).long()).backward(grad[:, 0] * (places[:, 0] >= 0))
    assert_gradients(batch, given, exact)
