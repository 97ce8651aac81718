"""The rotary operators of inference. The formulas multiply complex numbers."""

import pytest
import torch

import torch_npu
from fused.checking import FLOATS, assert_near, check, on_npu
from support import run_on


def turned(x, angles, interleaved):
    """Turns as many of the first pairs as there are angles."""
    count = angles.shape[-1]
    x = x.double().clone()
    first, second = (
        (x[..., : 2 * count : 2], x[..., 1 : 2 * count : 2])
        if interleaved
        else (x[..., :count], x[..., count : 2 * count])
    )
    product = torch.complex(first, second) * torch.polar(torch.ones_like(angles), angles)
    first.copy_(product.real)
    second.copy_(product.imag)
    return x


def tables(angles, interleaved, dtype):
    angles = angles.repeat_interleave(2, -1) if interleaved else torch.cat([angles] * 2, -1)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def turned_apart(x, angles):
    x = turned(x, angles, True)
    return torch.cat([x[..., ::2], x[..., 1::2]], -1)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("mode", ["half", "interleave"])
@pytest.mark.parametrize(
    ("sections", "order", "rows"),
    [
        (None, None, None),
        ([0, 0, 0], "default", None),
        ([4, 2, 2], "default", [0, 0, 0, 0, 1, 1, 2, 2]),
        ([4, 2, 2], "interleave", [0, 1, 2, 0, 1, 2, 0, 0]),
        ([1, 2, 3, 2], "default", [0, 1, 1, 2, 2, 2, 3, 3]),
    ],
)
def test_mrope(dtype, mode, sections, order, rows):
    angles, q, k = (
        torch.randn(11, 8).double(),
        torch.randn(5, 3, 24).to(dtype),
        torch.randn(5, 1, 24).to(dtype),
    )
    positions = torch.randint(11, (len(sections), 5) if rows else (5,))
    own = angles[positions[rows].T, range(8)] if rows else angles[positions]
    given = on_npu(
        (positions, q.flatten(1), k.flatten(1), torch.cat([angles.cos(), angles.sin()], 1).to(dtype))
    )
    results = torch_npu.npu_mrope(*given, 24, mrope_section=sections, rotary_mode=mode, cache_mode=order)
    for result, x in zip(results, (q, k), strict=True):
        assert_near(result, turned(x, own[:, None], mode == "interleave").flatten(1))


@pytest.mark.parametrize("neox", [False, True])
def test_the_older_rotation_works_in_place(neox):
    angles, fused, positions = (
        torch.randn(11, 8).double(),
        torch.randn(5, 4, 16).half(),
        torch.randint(11, (5,)),
    )
    given, table = fused.npu(), torch.cat([angles.cos(), angles.sin()], 1).half().npu()
    torch_npu._npu_rotary_embedding(positions.npu(), given[:, :2].flatten(1), given[:, 2:3], 16, table, neox)
    assert_near(given[:, :3], turned(fused[:, :3], angles[positions, None], not neox))
    assert given[:, 3].cpu().equal(fused[:, 3])

    torch_npu._npu_rotary_embedding(positions.npu() + 11, given[:, 0], given[:, 1], 16, table, neox)
    with pytest.raises(RuntimeError, match="cos_sin_cache has 11 rows"):
        torch.npu.synchronize()


def test_a_card_would_ignore_a_second_table():
    code = """
        import pytest, torch, torch_npu
        first, second = (torch.ones(4, width).half().npu() for width in (16, 32))
        def rotate(table):
            tokens = torch.ones(2, 1, 32).half().npu()
            torch_npu._npu_rotary_embedding(torch.tensor([1]).npu(), *tokens, table.shape[1], table, True)
        rotate(first), rotate(first)
        with pytest.raises(RuntimeError, match="keeps the first"):
            rotate(second)
    """
    run_on(code, "--fail-on", "differs,doubtful")


@pytest.mark.parametrize("layout", ["BSND", "SBND", "BNSD", "TND"])
@pytest.mark.parametrize("mode", ["half", "interleave", "quarter"])
def test_query_and_key_turn_in_place(layout, mode):
    def arranged(x):
        return x.flatten(0, 1) if layout == "TND" else torch.einsum(f"bsnd->{layout.lower()}", x)

    # 'quarter' turns each half of the rotated part by itself.
    parts = 2 if mode == "quarter" else 1
    angles, q, k = (
        torch.randn(2, 3, 1, parts, 4 // parts).double(),
        torch.randn(2, 3, 4, 12),
        torch.randn(2, 3, 2, 12),
    )
    both = [x.flatten(-2) for x in tables(angles, mode == "interleave", torch.float32)]
    given = on_npu([arranged(x) for x in (q, k, *both)])
    results = torch_npu.npu_apply_rotary_pos_emb(*given, layout, mode)
    for result, argument, x in zip(results, given, (q, k), strict=False):
        start = turned(x[..., :8].unflatten(-1, (parts, -1)), angles, mode == "interleave").flatten(-2)
        assert result is argument
        assert_near(result, arranged(torch.cat([start, x[..., 8:]], -1)))


@pytest.mark.parametrize("steps", [1, 5])
def test_interleave_rope(steps):
    angles, x = torch.randn(2, 1, steps, 32).double(), torch.randn(2, 3, 5, 192).bfloat16()[..., 128:]
    check(
        torch_npu.npu_interleave_rope,
        lambda x, *_: turned_apart(x, angles),
        x,
        *tables(angles, False, x.dtype),
    )


def test_a_float32_table_turns_half_precision_heads():
    angle, (query, key) = torch.tensor(0.3), torch.tensor([[[1.0, 0]], [[0, 1.0]]]).half().npu()
    table = torch.stack([angle.cos(), angle.sin()])[None]
    torch_npu._npu_rotary_embedding(torch.tensor([0]).npu(), query, key, 2, table.npu(), True)
    assert_near(query, table)
    assert_near(key, table.flip(1) * torch.tensor([-1, 1]))
