"""float16 and bfloat16 are summed in float32 and rounded once, as on a card."""

import random

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from conformance.roundings import HALF_TYPES, MOST_ROUNDINGS, KernelAudit, in_float64, roundings_between
from support import captured

pytestmark = pytest.mark.host_only("a GPU's kernels round as they do under CUDA")

ROWS = 8192


def first_rows(x, count=1):
    return torch.arange(len(x), device=x.device) % count


def image(x, channels=2):
    return x.view(1, channels, 64, -1)


def volume(x):
    return x.view(1, 2, 32, 32, -1)


def spread(x):
    return first_rows(x)[:, None].expand_as(x)


def attend(query, key, value, **options):
    return F.scaled_dot_product_attention(query[None, None], key[None, None], value[None, None], **options)


# Each takes 8,192 rows of 8, and 8 rows of 8. All values are positive, so errors add up.
REDUCTIONS = {
    "sum": lambda x, w: (x.sum(), x.sum(0), x.view(64, 4, -1).sum((0, 2)), x.T.sum(1), x.nansum(0)),
    "mean": lambda x, w: (x.mean(), x.mean(0), x.view(64, 4, -1).mean((0, 2))),
    "variance": lambda x, w: (x.var(), x.var(0), x.std(0), *torch.var_mean(x, 0)),
    "norm": lambda x, w: (
        x.norm(),
        x.norm(dim=0),
        x.norm(1, dim=0),
        x.norm(3, dim=0),
        *torch._foreach_norm([x]),
    ),
    "product": lambda x, w: ((1 + (x - 0.5) / 64).prod(0), (1 + (x - 0.5) / 64).cumprod(0)),
    "cumsum": lambda x, w: (x.cumsum(0), x.logcumsumexp(0)),
    "logsumexp": lambda x, w: x.logsumexp(0),
    "softmax": lambda x, w: (x.softmax(0) * x, x.log_softmax(0), x.view(8, -1).log_softmax(1)),
    "broadcast": lambda x, w: (x * w[0], x + w[1], w[:1].repeat(ROWS, 1), w.repeat_interleave(1024, 0)),
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "products": lambda x, w: (x.T @ x, x.T @ x[:, 0], x[:, 0] @ x[:, 1], x.T[None] @ x[None]),
    "addbmm": lambda x, w: torch.addbmm(w, x.view(-1, 8, 8), x.view(-1, 8, 8)),
    "bilinear": lambda x, w: F.bilinear(x, x, w[None]),
    "convolution": lambda x, w: F.conv1d(x[:, None], w[:, None, :3], w[0]),
    "convolution, dilated": lambda x, w: F.conv1d(x.view(1, 1, -1), w[:, None, :2], w[0], dilation=2),
    "convolution, depthwise": lambda x, w: F.conv2d(image(x, 8), w.view(8, 1, 2, 4), w[0], groups=8),
    "convolution, transposed": lambda x, w: F.conv_transpose2d(image(x, 8), w.view(8, 2, 2, 2)),
    "convolution, 3-D": lambda x, w: F.conv3d(volume(x), w.view(4, 2, 2, 2, 2)),
    "layer norm": lambda x, w: F.layer_norm(x + 30, [8], w[0], w[1]),
    "layer norm, float32 weights": lambda x, w: F.layer_norm(x, [8], wide(w[0]), wide(w[1])),
    "batch norm": lambda x, w: F.batch_norm(x + 30, None, None, w[0], w[1], training=True),
    "group norm": lambda x, w: F.group_norm(x, 2, w[0], w[1]),
    "instance norm": lambda x, w: F.instance_norm(x.view(1, 8, -1), weight=w[0], bias=w[1]),
    "rms norm": lambda x, w: F.rms_norm(x, [8], w[0]),
    "weight norm": lambda x, w: (
        torch._weight_norm(x, w[:1], 1),
        torch._weight_norm(x.view(8, -1), w[:, :1], 0),
    ),
    "prelu": lambda x, w: F.prelu(-x, w[0]),
    "embedding": lambda x, w: F.embedding(first_rows(x, 2), w, padding_idx=1),
    "embedding, scaled": lambda x, w: F.embedding(first_rows(x, 3).int(), w, scale_grad_by_freq=True),
    "embedding bag": lambda x, w: [
        F.embedding_bag(first_rows(x)[None], w, mode=mode) for mode in ("sum", "mean")
    ],
    "embedding bag, max": lambda x, w: F.embedding_bag(first_rows(x)[:, None], w, mode="max"),
    "indexing": lambda x, w: (w[first_rows(x)], w.index_select(0, first_rows(x)), w.take(first_rows(x))),
    "gather": lambda x, w: w.gather(0, spread(x)),
    "index_add": lambda x, w: (
        w.index_add(0, first_rows(x), x),
        w.index_put([first_rows(x)], x, accumulate=True),
    ),
    "scatter": lambda x, w: (w.scatter_add(0, spread(x), x), w.scatter_reduce(0, spread(x), x, "mean")),
    "cross entropy": lambda x, w: F.cross_entropy(x, first_rows(x, 8), w[0].detach(), label_smoothing=0.1),
    "nll loss": lambda x, w: (
        F.nll_loss(x, first_rows(x)),
        F.nll_loss(image(x), spread(x).reshape(1, 64, -1)[..., :512]),
    ),
    "logit loss": lambda x, w: F.binary_cross_entropy_with_logits(
        x, x.detach(), w[0].detach(), pos_weight=w[1].detach()
    ),
    "losses": lambda x, w: [
        loss(x * 0.9, x.detach().flip(0))
        for loss in (
            F.mse_loss,
            F.l1_loss,
            F.smooth_l1_loss,
            F.huber_loss,
            F.binary_cross_entropy,
            F.soft_margin_loss,
        )
    ],
    "average pool": lambda x, w: (F.avg_pool2d(image(x), 32, 8), F.avg_pool3d(volume(x), 16, 8)),
    "adaptive pool": lambda x, w: (
        [F.adaptive_avg_pool2d(image(x), size) for size in (1, 3)] + [F.adaptive_avg_pool3d(volume(x), 3)]
    ),
    "adaptive pool, widening": lambda x, w: (
        F.adaptive_avg_pool2d(w[None], 256),
        F.adaptive_max_pool2d(w[None], 256),
    ),
    "max pool": lambda x, w: (
        F.max_pool2d(image(x)[..., :64], 32, 1),
        F.max_pool3d(volume(x)[..., :12], 12, 1),
    ),
    "upsampling": lambda x, w: [
        F.interpolate(w[None, None, :2, :2], 180, mode=mode) for mode in ("nearest", "bilinear", "bicubic")
    ],
    "antialiasing": lambda x, w: F.interpolate(image(x), 2, mode="bilinear", antialias=True),
    "padding": lambda x, w: F.pad(w[None], [90] * 4, mode="replicate"),
    "fold": lambda x, w: (F.unfold(image(x)[..., :40, :40], 20), x[:, 0][:1024].unfold(0, 512, 1)),
    "grid sample": lambda x, w: F.grid_sample(w[None, None], x.view(1, 128, -1, 2), align_corners=False),
    "grid sample, large image": lambda x, w: F.grid_sample(
        x.view(1, 1, 256, 256), w.view(1, 4, 8, 2), align_corners=False
    ),
    "attention over keys": lambda x, w: attend(w, x, x),
    "attention over queries": lambda x, w: attend(x, w, w),
    "distances": lambda x, w: torch.cdist(x.T, x.T.flip(1), p=1),
    "trace": lambda x, w: x.view(256, 256).trace(),
}


def wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def inputs(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=generator).to("npu", dtype).requires_grad_() for shape in shapes]


def with_gradients(function, *given):
    torch.manual_seed(0)
    results = function(*given)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    differentiable = [result for result in results if result.requires_grad]
    return results, [
        torch.autograd.grad(result, given, torch.rand_like(result), retain_graph=True, allow_unused=True)
        for result in differentiable
    ]


def assert_rounded_once(function, *given, dtype, run=lambda function, *given: function(*given)):
    exact = function(*in_float64(given))
    assert roundings_between(run(function, *given), exact, [], dtype) <= MOST_ROUNDINGS


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_each_kernel_of_a_long_reduction_rounds_once(name, dtype):
    if name == "product" and torch.__version__ < "2.13":
        pytest.skip("under a dispatch mode, this PyTorch's gradient of cumprod takes minutes")
    if (name, dtype) == ("cumsum", torch.float16) and torch.__version__ < "2.9":
        pytest.skip("this PyTorch's gradient of logcumsumexp refuses float16 on every device")
    with KernelAudit(dtype) as audit:
        with_gradients(REDUCTIONS[name], *inputs(dtype, (ROWS, 8), (8, 8)))
    assert audit.worst
    assert audit.beyond_limit() == {}


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    "space",
    [torch.linspace, torch.logspace, lambda *bounds, **given: torch.arange(0.1, 3.3, 0.0007, **given)],
)
def test_a_long_range_rounds_once(space, dtype):
    actual = space(0.1, 3.3, 70_000, dtype=dtype, device="npu")
    assert (
        roundings_between(actual, space(0.1, 3.3, 70_000, dtype=torch.float64), [], dtype) <= MOST_ROUNDINGS
    )


# What a card has a kernel for and the CPU does not, with whether that takes bfloat16 too.
LACKED_BY_THE_CPU = {
    "cdist": (lambda x: torch.cdist(x[0, 0], x[0, 1], p=1), True),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 2), True),
    "bilinear": (lambda x: F.interpolate(x, size=2, mode="bilinear", antialias=True), True),
    "bicubic": (lambda x: F.interpolate(x, size=2, mode="bicubic", antialias=True), True),
    "ctc_loss": (
        lambda x: F.ctc_loss(x[0], first_rows(x[0])[:, None] + 1, [4] * 4, [1] * 4, reduction="sum"),
        True,
    ),
    "multilabel": (lambda x: F.multilabel_margin_loss(x[0, 0], spread(x[0, 0]).contiguous()), True),
    "rrelu": (lambda x: F.rrelu(-x, 0.25, 0.25, training=True), True),
    "pdist": (lambda x: F.pdist(x[0, 0]), False),
    "qr": (lambda x: torch.linalg.qr(x[0, 0]).R, False),
}


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("name", LACKED_BY_THE_CPU)
def test_half_types_that_only_a_card_has(name, dtype):
    call, takes_bfloat16 = LACKED_BY_THE_CPU[name]
    [x] = inputs(dtype, (1, 4, 4, 4))
    if dtype == torch.float16 or takes_bfloat16:
        assert call(x).dtype == dtype
        assert_rounded_once(call, x, dtype=dtype)
    else:
        with pytest.raises(RuntimeError, match=r"(?i)bfloat16"):
            call(x).cpu()


def test_the_audit_sees_a_kernel_that_sums_in_half_precision():
    ones = torch.ones(4096, dtype=torch.bfloat16)
    summed = torch.zeros(1, dtype=torch.bfloat16).index_put([ones.long() * 0], ones, accumulate=True)
    assert (
        roundings_between(summed, torch.tensor([4096.0], dtype=torch.float64), [ones], torch.bfloat16) > 100
    )


def strided(random, *shape, dtype):
    """Transposed, with gaps or expanded."""
    kind = random.choice(["plain", "plain", "transposed", "transposed", "gaps", "expanded"])
    whole = (torch.randn(*shape[:-1], 2 * shape[-1]) * (40 if dtype == torch.int8 else 1)).to(dtype).npu()
    if kind == "gaps":
        return whole[..., ::2]
    dense = whole[..., : shape[-1]].contiguous()
    if kind == "transposed" and len(shape) > 1:
        return dense.mT.contiguous().mT
    return dense[:1].expand(shape) if kind == "expanded" else dense


def sizes_of_a_product(random):
    """Around the sizes at which the work is split another way."""
    sizes = [
        random.choice([1, 2, 16, 17, 70]),
        random.choice([1, 33, 300, 1025]),
        random.choice([260, 2049, 4100]),
    ]
    random.shuffle(sizes)
    return sizes


@pytest.fixture(params=[True, False], ids=["with oneDNN", "without"])
def onednn(request):
    # PyTorch's test utilities forbid this outside `flags`, whose arguments differ between releases.
    with torch.backends.__allow_nonbracketed_mutation():
        torch.backends.mkldnn.enabled = request.param
        yield
        torch.backends.mkldnn.enabled = True


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("seed", range(24))
def test_products_of_any_size_and_layout(seed, dtype, onednn):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows, terms, columns = sizes_of_a_product(draw)
    batch = draw.choice([(), (), (3,)])
    a, b = strided(draw, *batch, rows, terms, dtype=dtype), strided(draw, *batch, terms, columns, dtype=dtype)
    addend = strided(draw, *draw.choice([(columns,), (*batch, rows, columns)]), dtype=dtype)
    factors = {"beta": draw.choice([0, 1, 0.5]), "alpha": draw.choice([1, 1, -2])}
    add = torch.baddbmm if batch else torch.addmm

    def products(addend, a, b):
        updated = addend.expand(*batch, rows, columns).clone()
        (updated.baddbmm_ if batch else updated.addmm_)(a, b, **factors)
        into = torch.matmul(a, b, out=a.new_empty(*batch, columns, rows).mT)
        return a @ b, add(addend, a, b, **factors), updated, into, a.flatten(0, -2) @ b.flatten()[:terms]

    assert_rounded_once(products, addend, a, b, dtype=dtype)


@pytest.mark.parametrize("seed", range(12))
def test_products_of_int8_are_exact(seed, onednn):
    draw = random.Random(seed)
    rows, terms, columns = sizes_of_a_product(draw)
    a, b = strided(draw, rows, terms, dtype=torch.int8), strided(draw, terms, columns, dtype=torch.int8)
    assert torch.equal(torch._int_mm(a, b).cpu().double(), a.cpu().double() @ b.cpu().double())


def test_a_sum_of_int8_products_passes_what_float32_counts(onednn):
    a = torch.full((20, 4099), -127, dtype=torch.int8, device="npu")
    assert torch._int_mm(a, a.T).eq(4099 * 127 * 127).all()


def test_a_beta_of_zero_ignores_the_addend():
    x = torch.ones(70, 70, dtype=torch.bfloat16, device="npu")
    assert torch.addmm(x * torch.nan, x, x, beta=0).eq(70).all()


@pytest.mark.parametrize("other", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    "call",
    [torch.mm, lambda x, y: F.conv1d(x[None], y[..., None]), lambda x, y: x.index_add(0, first_rows(x), y)],
)
def test_mixed_dtypes_are_still_refused(call, other):
    x = torch.ones(4, 4, dtype=torch.bfloat16, device="npu")
    with pytest.raises(RuntimeError, match="type"):
        call(x, x.to(other)).cpu()


def test_an_overlap_is_still_refused():
    x = torch.ones(4, dtype=torch.bfloat16, device="npu")
    with pytest.raises(RuntimeError, match="memory location"):
        x[1:].index_add_(0, first_rows(x[1:]), x[:-1]).cpu()


def sums(x, w):
    """Gradients that the CPU sums in half precision."""
    y = F.layer_norm(x, [8], w[0], w[1]), F.embedding(first_rows(x), w), w[first_rows(x)], F.linear(x, w)
    return [torch.autograd.grad(each, w, x.detach())[0] for each in y]


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_graph_rounds_once(dtype):
    def replayed(function, *given):
        graph, results = captured(lambda: function(*given))
        graph.replay()
        return results

    assert_rounded_once(sums, *inputs(dtype, (ROWS, 8), (8, 8)), dtype=dtype, run=replayed)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_compiled_code_rounds_once(dtype):
    def forward(x, w, rows):
        scatters = w.index_add(0, rows, x), w.scatter_add(0, rows[:, None].expand_as(x), x)
        return F.layer_norm(x, [8], w[0], w[1]), F.embedding(rows, w), w[rows], F.linear(x, w), *scatters

    def differentiate(function, x, w):
        results = function(x, w, first_rows(x))
        return results, torch.autograd.grad(results[:4], w, [x.detach()] * 4)

    given = inputs(dtype, (ROWS, 8), (8, 8))
    actual = differentiate(torch.compile(forward), *given)
    assert roundings_between(actual, differentiate(forward, *in_float64(given)), [], dtype) <= MOST_ROUNDINGS


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_the_vendors_grouped_product_rounds_once(dtype):
    x, w = (each.detach() for each in inputs(dtype, (ROWS, 8), (ROWS, 8)))
    totals = torch.tensor([ROWS], device="npu")
    [y] = torch_npu.npu_grouped_matmul([x.T], [w], group_list=totals, split_item=3, group_type=2)
    assert roundings_between(y[0], x.cpu().double().T @ w.cpu().double(), [], dtype) <= MOST_ROUNDINGS


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_wide_copies_are_not_device_memory(dtype):
    x, w = (each.detach() for each in inputs(dtype, (512, 256), (256, 256)))
    rows = first_rows(x)
    for call in (
        lambda: x @ w,
        lambda: w.index_add(0, rows, x),
        lambda: F.conv1d(x[..., None], w[..., None]),
    ):
        before = torch.npu.memory_stats()["requested_bytes.all.allocated"]
        result = call()
        torch.npu.synchronize()
        assert torch.npu.memory_stats()["requested_bytes.all.allocated"] - before == result.nbytes


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize(("mode", "rank"), [("linear", 1), ("bilinear", 2), ("trilinear", 3)])
def test_interpolation_rounds_once(mode, rank, dtype):
    def outcome(x):
        y = F.interpolate(x.requires_grad_(), [11] * rank, mode=mode)
        return y.to(dtype), torch.autograd.grad(y, x, torch.ones_like(y))[0].to(dtype)

    x = torch.randn(1, 2, *[7] * rank).to(dtype)
    torch.testing.assert_close(outcome(x.npu()), outcome(x.float()), check_device=False, rtol=0, atol=0)


@pytest.mark.parametrize("softmax", [torch._softmax, torch._log_softmax])
def test_a_softmax_from_half_to_float(softmax):
    def outcome(x, widens):
        y = softmax(x.requires_grad_(), 1, widens)
        return y, torch.autograd.grad(y.square().sum(), x)[0].half()

    x = torch.randn(3, 5).half()
    for _ in range(4):  # Later calls take the `out=` form.
        torch.testing.assert_close(outcome(x.npu(), True), outcome(x.float(), False), check_device=False)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_a_fused_addition_and_relu(dtype):
    x, y = torch.randn(2, 9).to(dtype)
    assert (
        torch._add_relu(x.npu(), y.npu(), alpha=3).cpu().equal((x.float() + 3 * y.float()).relu().to(dtype))
    )


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_a_likelihood_without_weights_is_summed_in_float32(dtype):
    x, labels = torch.randn(4000, 1).to(dtype), torch.zeros(4000).long()
    found = F.nll_loss(x.npu(), labels.npu(), reduction="sum")
    assert found.cpu() == F.nll_loss(x.float(), labels, reduction="sum").to(dtype)
