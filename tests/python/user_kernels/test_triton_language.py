"""What interpreted Triton kernels compute, against PyTorch on the CPU."""

import functools
import itertools

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.language.extra import libdevice as portable_libdevice
from triton.language.extra.cann import extension, libdevice

from anypu._integration.interpreter import builder, calls, operators

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
exp_by_another_name = tl.exp


@triton.jit
def apply_to_block(x, out, FUNCTION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    result = FUNCTION(tl.load(x + COLUMNS * tl.arange(0, ROWS)[:, None] + tl.arange(0, COLUMNS)[None, :]))
    tl.store(out + tl.arange(0, result.numel), result.reshape(result.numel))


def check(function, x, expected, **tolerances):
    """The function gets x as one block of two dimensions."""
    out = torch.empty(expected.shape, dtype=expected.dtype, device="npu")
    apply_to_block[(1,)](x.npu(), out, triton.jit(function), *x.shape)
    assert_close(out.cpu(), expected, equal_nan=True, **tolerances)


EXACT = {"rtol": 0, "atol": 0}


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_operation_rounds_once(dtype):
    def arithmetic(x):
        return tl.where(x > 0.25, x * x + 1.5, -x - x.T)

    x = torch.randn(33, 33).to(dtype)
    check(arithmetic, x, torch.where(x.float() > 0.25, x * x + 1.5, -x - x.T), **EXACT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_conversions_round_to_even(dtype):
    def same(x):
        return x

    bits = torch.arange(2 ** (8 * dtype.itemsize)).to(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    every = bits.view(dtype)[None]
    check(same, every, every.float(), **EXACT)
    finite = every.float()[every.float().isfinite()].double().sort().values
    ties = ((finite[1:] + finite[:-1]) / 2).float()
    near = torch.stack([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    out = torch.empty(near.shape, dtype=dtype, device="npu")
    apply_to_block[(1,)](near.npu(), out, triton.jit(same), *near.shape)
    assert torch.equal(out.cpu().float(), near.to(dtype).float())


def test_casts_can_saturate_and_round_towards_zero():
    def saturated(x):
        return x.to(tl.int8, overflow_mode="saturate")

    def truncated(x):
        return x.to(tl.bfloat16, fp_downcast_rounding="rtz")

    x = torch.randn(4, 50) * 200
    check(saturated, x, x.clamp(-128, 127).to(torch.int8))
    check(saturated, x.int(), x.clamp(-128, 127).to(torch.int8))
    check(truncated, x, (x.view(torch.int32) & -65536).view(torch.float32), **EXACT)


@pytest.mark.parametrize("dtype", FLOATS)
def test_products_and_sums_accumulate_in_float32(dtype):
    def product(x):
        return tl.dot(x, x.trans())

    def sums(x):
        return x.sum(1)

    def running(x):
        return tl.cumsum(x, 1, reverse=True)

    def softmax(x):
        weights = exp_by_another_name(x - tl.max(x, 1, keep_dims=True))
        return weights / tl.sum(weights, 1)[:, None]

    x = torch.rand(5, 700).to(dtype)
    check(product, x, (x.double() @ x.double().T).float())
    check(sums, x, x.double().sum(1).to(dtype))
    check(running, x, x.double().flip(1).cumsum(1).flip(1).to(dtype))
    check(softmax, x, x.double().softmax(1).float())


@triton.jit
def linear_step(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def larger_magnitude(a, b):
    if tl.abs(a) > tl.abs(b):
        return a
    return b


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_reductions_that_pick(dtype):
    def first_largest(x):
        return tl.argmax(x, 1)

    def smallest(x):
        value, _ = tl.min(x, 0, return_indices=True)
        return value

    def branching(x):
        return tl.reduce(x, -1, larger_magnitude)

    def ordered(x):
        return tl.sort(x, descending=True)

    x = torch.randint(-4, 4, (6, 7)).to(dtype)
    x[:, 3] = -5
    check(first_largest, x, x.argmax(1))
    check(smallest, x, x.amin(0))
    check(branching, x, x[:, 3])
    check(ordered, x, x.sort(descending=True).values)


def test_a_scan_of_the_users_keeps_its_order():
    def recurrence(x):
        _, state = tl.associative_scan((x * 0.5, x), 1, linear_step)
        return state

    x = torch.rand(3, 11)
    states = itertools.accumulate(x.T, lambda state, each: state * each * 0.5 + each)
    check(recurrence, x, torch.stack(list(states), 1))


def test_pythons_own_forms_mean_what_they_do_in_compiled_code():
    limit = 3

    def masks(x):
        return (x > -2 and x < limit and not x == 0) or x == 5  # noqa: SIM201

    def division(x):
        return x // 3 * 100 + x % 3

    def loop(x):
        total, step = 0, 2
        for index in range(-3, 4, step):
            total += (index // 2).to(tl.int64)
        while total < 0:
            total += 5
        return max(x, total)

    x = torch.arange(-6, 6, dtype=torch.int32).view(2, 6)
    check(masks, x, (x > -2) & (x < 3) & (x != 0) | (x == 5))
    check(division, x, x.div(3, rounding_mode="trunc") * 100 + x.fmod(3))
    check(loop, x, x.clamp(min=0))


def test_scalar_arguments_are_typed_as_in_compiled_code():
    @triton.jit
    def describe(out, small, large, real, flag, nothing, pair):
        tl.static_assert(small.dtype == tl.int32 and large.dtype == tl.int64 and real.dtype == tl.float32)
        if flag and nothing is None:
            tl.store(out, (large >> 31).to(tl.float32) + small * real + tl.load(pair[0]) * pair[1])

    out = torch.ones(1, device="npu")
    describe[(1,)](out, 3, 2**31, 0.5, True, None, (out, 10))
    assert out.item() == 12.5


def test_block_pointers_pad_and_narrow_atomics_add():
    @triton.jit
    def pad(x, out):
        source = tl.make_block_ptr(x, (3, 5), (5, 1), (0, 2), (4, 4), (1, 0))
        block = tl.load(source, boundary_check=(0, 1), padding_option="nan")
        tl.store(tl.make_block_ptr(out, (4, 4), (4, 1), (0, 0), (4, 4), (1, 0)), block)
        tl.atomic_add(x + tl.zeros((6,), tl.int32), 1.0, tl.arange(0, 6) < 4)

    x = torch.arange(15).view(3, 5).bfloat16()
    source, out = x.npu(), torch.empty(4, 4, dtype=torch.bfloat16, device="npu")
    pad[(1,)](source, out)
    assert_close(out.cpu(), torch.nn.functional.pad(x[:, 2:], (0, 1, 0, 1), value=torch.nan), equal_nan=True)
    assert source[0, 0] == 4


def test_an_atomic_takes_a_value_that_is_broadcast():
    @triton.jit
    def add_sum(x, out):
        at = tl.arange(0, 8)
        tl.atomic_add(out + at, tl.sum(tl.load(x + at), 0, keep_dims=True))

    out = torch.zeros(8, device="npu")
    add_sum[(1,)](torch.arange(8.0, device="npu"), out)
    assert out.tolist() == [28] * 8


def test_random_numbers_are_philoxs():
    def drawn(x):
        return tl.randint(0, x)

    # The first word of Random123's known answer for a key and a counter of zeros.
    check(drawn, torch.zeros(1, 1, dtype=torch.int32), torch.tensor([[0x6627E8D5]]))


def test_the_dialects_slices():
    def shuffled(x):
        with extension.scope(core_mode="vector"):
            corner = extension.extract_slice(x, (1, 0), (2, 3), (1, 2))
        extension.compile_hint(corner, "dot_pad_only_k")
        for row in extension.parallel(0, 2, bind_sub_block=True):
            x = x.insert_slice(corner, (row, 1), (2, 3), (1, 1))
        return x + tl.extra.cann.extension.get_element(x, (2, 4))

    def outside(x):
        return extension.extract_slice(x, (2, 0), (2, 3), (1, 1))

    x = torch.randn(3, 5).bfloat16()
    expected = x.clone()
    expected[:2, 1:4] = expected[1:, 1:4] = x[1:, ::2]
    check(shuffled, x, expected + x[2, 4], **EXACT)
    with pytest.raises(RuntimeError, match=r"(?s)do not lie within 3.*in outside"):
        check(outside, x, x)


UNARY = (
    "exp exp2 log log2 log10 log1p expm1 sqrt rsqrt reciprocal sin cos tan asin acos atan sinh cosh tanh "
    "asinh acosh atanh erf erfinv lgamma floor ceil trunc relu isnan isinf signbit abs"
)
SAME_FUNCTIONS = {name: getattr(torch, name) for name in UNARY.split()} | {
    "nearbyint": torch.round,
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "cyl_bessel_i0": torch.i0,
    "isfinited": torch.isfinite,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_dialects_mathematics(dtype):
    x = torch.tensor([[-2.5, -0.5, -0.3, 0.1, 0.5, 0.9, 1.5, 2.5, 7.0, torch.nan]]).to(dtype)
    for name, same in SAME_FUNCTIONS.items():
        function = getattr(libdevice, name)

        def call(x):
            return function(x)  # noqa: B023

        expected = same(x.double())
        check(call, x, expected.to(dtype) if expected.is_floating_point() else expected)

    def binary(x):
        return libdevice.pow(x, 2.0) + libdevice.atan2(x, x + 1) * portable_libdevice.log1p(x)

    x = x.float()
    check(binary, x, x**2 + x.atan2(x + 1) * x.log1p())


@pytest.mark.parametrize("name", [*operators.BINARY, "minimum", "maximum", "where"])
def test_an_operators_shortcut_agrees_with_tritons_rules(name):
    builder.adapt_triton()
    dtypes = [tl.int1, tl.int8, tl.uint8, tl.int32, tl.uint32, tl.int64, tl.uint64, tl.float16, tl.float32]

    def block(dtype, shape):
        values = torch.randint(0 if "shift" in name else -7, 8, shape)
        return builder.tensor_of(builder.encode((values | 1).numpy(), dtype), dtype)

    def outcome(function, a, b):
        try:
            result = function(a, b)
        except Exception as error:
            return type(error)
        return result.type, result.handle.data.dtype, result.handle.data.tobytes()

    mask = [block(tl.int32, (2, 3)).__gt__(0, _semantic=builder.semantic)] if name == "where" else []
    short = operators.BINARY.get(name) or functools.partial(calls.callee(getattr(tl, name)), *mask)

    def by_the_rules(a, b):
        if name not in operators.BINARY:
            return getattr(tl, name)(*mask, a, b, _semantic=builder.semantic)
        if isinstance(a, tl.tensor):
            return getattr(a, f"__{name}__")(b, _semantic=builder.semantic)
        return getattr(b, f"__r{name}__")(a, _semantic=builder.semantic)

    makers = [
        lambda dtype=dtype, shape=shape: block(dtype, shape) for dtype in dtypes for shape in ((), (2, 3))
    ]
    numbers = [[3, 1000], [-3, -1000], [0.1, 1e30], [2**31, 2**32 - 1, 2**40]]
    pairs = [[(a(), b()) for _ in range(2)] for a, b in itertools.product(makers, repeat=2)]
    pairs += [[(make(), each) for each in same_kind] for make in makers for same_kind in numbers]
    pairs += [[(each, make()) for each in same_kind] for make in makers for same_kind in numbers]
    with builder.np.errstate(all="ignore"):
        for a, b in itertools.chain(*pairs):
            assert outcome(short, a, b) == outcome(by_the_rules, a, b), (str(a), str(b))
