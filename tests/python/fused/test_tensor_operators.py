"""The vendor's operators that move, fill and drop elements, against PyTorch's and NumPy's on the CPU."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch_npu
from fused.checking import FLOATS, assert_near, check, leaf
from support import run_on


def same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64, torch.bool])
def test_copies_in_another_arrangement(dtype):
    x = torch.randint(0, 9, (4, 3, 2)).to(dtype).permute(2, 1, 0)
    y = x.npu()
    same(torch_npu.npu_transpose(y, [2, 0, 1]), x.permute(2, 0, 1))
    same(torch_npu.npu_reshape(y, [6, 4]), x.reshape(6, 4))
    same(torch_npu.npu_broadcast(y[:, :1], [5, 2, 3, 4]), x[:, :1].expand(5, 2, 3, 4))
    same(torch_npu.npu_slice(y, [1, 0, 1], [1, 2, 3]), x[1:, :2, 1:])
    same(torch_npu.npu_pad(y, [1, 0, 2]), F.pad(x, (0, 0, 2, 0, 1, 0)))
    same(torch_npu.one_(y), torch.ones_like(x))


def test_reshaping_and_permuting_in_either_order():
    for first, shape, formula in [
        (True, [4, 6], lambda x, *_: x.permute(2, 0, 1).reshape(4, 6)),
        (False, [3, 4, 2], lambda x, *_: x.reshape(3, 4, 2).permute(2, 0, 1)),
    ]:
        assert check(
            torch_npu.npu_confusion_transpose, formula, leaf(2, 3, 4), [2, 0, 1], shape, first
        ).is_contiguous()
    with pytest.raises(RuntimeError, match="perm must name each"):
        torch_npu.npu_transpose(torch.ones(2, 2).npu(), [1, -1])


def test_strided_slices_are_numpys():
    rng, x = random.Random(0), torch.randn(3, 4, 5)

    def end():
        return rng.choice([None, *range(-6, 7)])

    for _ in range(200):
        index = [
            rng.choice([rng.randrange(-3, 3), slice(end(), end(), rng.choice([-3, -1, 1, 2]))])
            for _ in range(2)
        ]
        for extra in rng.sample([None, ...], rng.randrange(3)):
            index.insert(rng.randrange(len(index) + 1), extra)
        cuts = [i if isinstance(i, slice) else slice(i if isinstance(i, int) else 0, 0, 1) for i in index]
        masks = [[cut.start is None for cut in cuts], [cut.stop is None for cut in cuts]]
        masks += [[i is ... for i in index], [i is None for i in index], [isinstance(i, int) for i in index]]
        lists = [cut.start or 0 for cut in cuts], [cut.stop or 0 for cut in cuts], [cut.step for cut in cuts]
        found = torch_npu.npu_indexing(
            x.npu(), *lists, *(sum(on << i for i, on in enumerate(mask)) for mask in masks)
        )
        np.testing.assert_array_equal(found.cpu().numpy(), x.numpy()[tuple(index)], strict=True)


def test_what_strided_slices_refuse():
    x = torch.ones(2, 2).npu()
    with pytest.raises(RuntimeError, match="positive stride"):
        torch_npu.npu_indexing(x, [1], [0], [-1], shrink_axis_mask=1)
    with pytest.raises(RuntimeError, match="at most 8 dimensions"):
        torch_npu.npu_indexing(x, [0] * 7, [1] * 7, [1] * 7, new_axis_mask=127)


def test_rows_extremes_and_sorting():
    check(
        torch_npu.npu_gather_sparse_index,
        lambda x, index: x[index],
        leaf(4, 3),
        torch.tensor([[3, 0], [3, 1]]),
    )
    x = leaf(3, 5, 2)
    for operator, formula in [(torch_npu.npu_max, torch.max), (torch_npu.npu_min, torch.min)]:
        _, indices = check(operator, lambda *given, formula=formula: formula(*given)[0], x, 1, True)
        same(indices, formula(x, 1, True)[1].int())
    same(torch_npu.npu_sort_v2(x.detach().npu(), 1, True), x.detach().sort(1, descending=True)[0])


@pytest.mark.parametrize(
    ("repeats", "dim"), [(3, 0), (2, None), ([2], 1), ([1, 0, 3], 1), ([1, 2] * 3, None)]
)
def test_the_gradient_of_a_repetition(repeats, dim):
    x, counts = leaf(2, 3), repeats if isinstance(repeats, int) else torch.tensor(repeats)
    y = x.repeat_interleave(counts, dim)
    grad = torch.randn_like(y)
    given = grad.npu(), x.detach().npu()
    if isinstance(repeats, int):
        found = torch_npu.repeat_interleave_backward_int(*given, counts, dim)
    else:
        found = torch_npu.repeat_interleave_backward_tensor(*given, counts.npu(), dim)
    assert_near(found, torch.autograd.grad(y, x, grad)[0])


def test_one_hot():
    classes = torch.tensor([[2, 0], [7, -1]])
    same(
        torch_npu.npu_one_hot(classes.npu(), -1, 3, 5, -1), (classes[..., None] == torch.arange(3)) * 6.0 - 1
    )
    code = """
        import torch, torch_npu
        found = torch_npu.npu_one_hot(torch.tensor([2, 0]).npu(), 0, 3)
        assert found.dtype == torch.int64 and found.tolist() == [[0, 1], [0, 0], [1, 0]]
    """
    run_on(code, "--chip", "950")


def test_ranges_are_filled_in_turn():
    x, values = torch.randn(2, 5, 6), torch.tensor([7.0, 8.0])
    start, end = torch.tensor([[0, 3], [1, 4]]).int(), torch.tensor([[2, 5], [2, 4]]).int()
    by_row, everywhere = x.clone(), x.clone()
    by_row[0, :, :2], by_row[1, :, 3:5], by_row[0, :, 1] = 7, 7, 8
    everywhere[:, [0, 3, 4]], everywhere[:, 1] = 7, 8
    for axis, expected in [(-1, by_row), (1, everywhere)]:
        same(torch_npu.npu_masked_fill_range(x.npu(), start.npu(), end.npu(), values.npu(), axis), expected)


def test_copying_memory_ignores_shapes_and_strides():
    target, source = torch.zeros(2, 3).npu(), torch.arange(8.0).npu()
    assert torch_npu.copy_memory_(target.t(), source.view(4, 2)).equal(source[:6].view(2, 3).t())
    with pytest.raises(RuntimeError, match="src does not hold 6"):
        torch_npu.copy_memory_(target, source[3:])


def test_exponential_numbers_follow_the_generator():
    generator = torch.Generator("npu")
    first, second = (
        torch_npu.npu_sim_exponential_(
            torch.empty(20000, device="npu"), 4, generator=generator.manual_seed(3)
        )
        for _ in range(2)
    )
    assert first.equal(second) and first.mean().item() == pytest.approx(0.25, rel=0.05)


def bits(mask, *shape):
    flags = np.unpackbits(mask.cpu().numpy(), count=np.prod(shape), bitorder="little")
    return torch.from_numpy(flags).view(shape)


@pytest.mark.parametrize("dtype", FLOATS)
def test_dropout_keeps_what_its_mask_says(dtype):
    x = leaf(50, 61, dtype=dtype)
    torch.manual_seed(1)
    mask = torch_npu.npu_dropout_gen_mask(x.shape, 0.25, device="npu")
    kept = bits(mask, *x.shape)
    assert mask.shape == (384,) and kept.float().mean().item() == pytest.approx(0.75, abs=0.03)
    torch.manual_seed(1)
    assert check(torch_npu._npu_dropout, lambda x, p: x * kept / (1 - p), x, 0.25)[1].equal(mask)
    check(torch_npu.npu_dropout_do_mask, lambda x, _, p: x * kept / (1 - p), x, mask.cpu(), 0.25)
    assert not torch_npu._npu_dropout(x.npu(), 0.25)[1].equal(mask)
    assert not torch_npu._npu_dropout(x.npu(), 1.0)[0].any()


def test_attention_drops_what_the_mask_of_its_seed_and_offset_says():
    q, k, v = leaf(2, 2, 70, 4), leaf(2, 2, 9, 4), leaf(2, 2, 9, 4)

    def attend(*inputs, **options):
        torch.manual_seed(5)
        return torch_npu.npu_fusion_attention(*inputs, 2, "BNSD", keep_prob=0.7, **options)

    seed, offset = attend(q.npu(), k.npu(), v.npu())[4:6]
    for numbers in [(seed, offset), (11, 4)]:
        mask = torch_npu._npu_dropout_gen_mask(q.detach().npu(), [2, 2, 70, 9], 0.3, *numbers)
        given = {} if numbers == (seed, offset) else {"dropout_mask": mask.cpu(), "seed": 11, "offset": 4}
        factors = bits(mask, 2, 2, 70, 9) / 0.7
        check(
            attend,
            lambda q, k, v, factors=factors, **_: (q @ k.mT).softmax(-1) * factors @ v,
            q,
            k,
            v,
            **given,
        )
