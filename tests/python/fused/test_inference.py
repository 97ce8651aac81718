"""The paged cache and the attention that reads it."""

import itertools
import random

import pytest
import torch

import torch_npu
from fused.checking import FLOATS, assert_near, on_npu
from fused.families.attention import in_second_version, infer_v2
from support import ROOT, blocked_stream, run_on
from torch_npu import npu_fused_infer_attention_score as infer
from torch_npu import npu_scatter_pa_kv_cache as scatter

BLOCK = 16
COMPRESSED = torch.ones(2048, 2048, dtype=torch.int8).triu(1)


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype, device="npu")


def attend(q, k, v, hidden=None, scale=1.0, bias=0):
    """One sequence as [length, heads, width], in float64. Gives the output and the logsumexp."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ind,jnd->nij", q.double(), k) * scale + bias
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    return torch.einsum("nij,jnd->ind", scores.softmax(-1).nan_to_num(0), v), scores.logsumexp(-1).T[
        ..., None
    ]


def lse_of(parts):
    """A card marks a query that sees no key with plus infinity."""
    lse = torch.cat([lse for _, lse in parts]).float()
    return lse.masked_fill(lse.isinf(), torch.inf)


def hidden_by(mode, queries, keys, before, after):
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries if mode > 2 else 0)
    return distance > 0 if mode in (2, 3) else (distance < -before) | (distance > after)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8], ids=str)
@pytest.mark.parametrize("mode", ["Norm", None, "PA_NZ"])
def test_scatter_writes_its_slots_and_nothing_else(dtype, mode):
    piece = 32 // dtype.itemsize
    key, value = (torch.randn(2, 6, 2, 32) * 20).to(dtype)
    slots = torch.tensor([17, -1, 0, 47, -1, 18])
    # Keys and values alternate block by block in one buffer.
    shape = (64 // piece, BLOCK, piece) if mode == "PA_NZ" else (BLOCK, 2, 32)
    expected = torch.full((3, 2, *shape), 7, dtype=dtype)
    buffer, given = expected.npu(), on_npu((key, value, slots))
    with blocked_stream():
        assert scatter(*given[:2], buffer[:, 0], buffer[:, 1], given[2], cache_mode=mode) is None
    for which, (token, slot), element in itertools.product(range(2), enumerate(slots.tolist()), range(64)):
        block, row = divmod(slot, BLOCK)
        place = (element // piece, row, element % piece) if mode == "PA_NZ" else (row, *divmod(element, 32))
        if slot >= 0:
            expected[(block, which, *place)] = (key, value)[which][token].flatten()[element]
    assert buffer.cpu().equal(expected)


# From [blocks, block_size, heads, width].
CACHES = {
    3: lambda x: x.flatten(2),
    4: lambda x: x.transpose(1, 2).contiguous(),
    5: lambda x: x.unflatten(3, (-1, 16)).permute(0, 2, 3, 1, 4).contiguous(),
}


@pytest.mark.parametrize("seed", range(24))
def test_paged_attention(seed):
    draw = random.Random(seed)
    dtype, rank, mode = FLOATS[seed % 3], 3 + seed // 3 % 3, draw.choice([0, 2, 3, 4])
    heads, key_heads = draw.choice([(4, 4), (6, 2), (3, 1)])
    queries = [draw.choice([1, 2, 70]) for _ in range(3)]
    keys = [count + draw.choice([0, 15, 600]) for count in queries[:2]] + [0]
    rope = draw.choice([0, 16])
    q = torch.randn(sum(queries), heads, 32 + rope, dtype=dtype)
    k, v = ([torch.randn(n, key_heads, width, dtype=dtype) for n in keys] for width in (32 + rope, 16))

    # What no sequence owns is NaN in the cache, and out of range in the table.
    table, free = torch.full((3, 44), 10**6, dtype=torch.int32), draw.sample(range(90), 90)
    caches = [torch.full((90, BLOCK, key_heads, width), torch.nan, dtype=dtype) for width in (32 + rope, 16)]
    for index, length in enumerate(keys):
        for start in range(0, length, BLOCK):
            table[index, start // BLOCK] = block = free.pop()
            for cache, rows in zip(caches, (k, v), strict=True):
                cache[block, : min(BLOCK, length - start)] = rows[index][start : start + BLOCK]

    arrange = CACHES[rank]
    given = {"query": q[..., :32], "key": arrange(caches[0][..., :32]), "value": arrange(caches[1])}
    given |= {"query_rope": q[..., 32:], "key_rope": arrange(caches[0][..., 32:])} if rope else {}
    given = on_npu(given | {"block_table": table, "atten_mask": COMPRESSED if mode else None})
    given |= {"actual_seq_lengths": list(itertools.accumulate(queries)), "sparse_mode": mode, "scale": 0.2}
    given |= {"num_heads": heads, "num_key_value_heads": key_heads, "pre_tokens": 9, "next_tokens": 1}
    with blocked_stream():
        lengths = torch.tensor(keys)
        output, lse = (infer, infer_v2)[seed % 2](
            **given,
            actual_seq_lengths_kv=lengths,
            input_layout="TND",
            block_size=BLOCK,
            softmax_lse_flag=True,
        )
        lengths.zero_()

    expected = [
        attend(*inputs, hidden_by(mode, len(inputs[0]), len(inputs[1]), 9, 1) if mode else None, 0.2)
        for inputs in zip(q.split(queries), k, v, strict=True)
    ]
    assert output.dtype == dtype
    assert_near(output, torch.cat([part for part, _ in expected]))
    torch.testing.assert_close(lse.cpu(), lse_of(expected))


def arranged(x, layout):
    """From [batch, length, heads, width]."""
    letters = layout.replace("H", "ND").replace("T", "S").lower()
    x = torch.einsum(f"bsnd->{letters}", x)
    return x.flatten(-2) if "H" in layout else x


LAYOUTS = (
    "BSH BSND BNSD TND NTD NSD BNSD_BSND BSH_BNSD BSND_BNSD NTD_TND TND_NTD BSH_NBSD BSND_NBSD BNSD_NBSD"
)


@pytest.mark.parametrize("layout", LAYOUTS.split())
def test_layouts_with_a_mask_and_a_bias(layout):
    inputs, _, result = layout.partition("_")
    batch = 2 if "B" in layout else 1
    q, k, v = torch.randn(batch, 5, 4, 8), torch.randn(batch, 7, 2, 8), torch.randn(batch, 7, 2, 6)
    mask, bias = torch.rand(batch, 6, 9) < 0.3, torch.randn(1, 4, 5, 7)
    queries, keys = [5, 3][:batch], [7, 4][:batch]
    output, lse = infer(
        *on_npu([arranged(x, inputs) for x in (q, k, v)]),
        **on_npu({"atten_mask": mask, "pse_shift": bias}),
        actual_seq_lengths=queries,
        actual_seq_lengths_kv=keys,
        num_heads=4,
        num_key_value_heads=2,
        input_layout=layout,
        scale=0.5,
        pre_tokens=2,
    )
    expected = torch.zeros(batch, 5, 4, 6).double()
    for b, (m, n) in enumerate(zip(queries, keys, strict=True)):
        hidden = mask[b, :m, :n] | hidden_by(0, m, n, 2, 99)
        expected[b, :m] = attend(q[b, :m], k[b, :n], v[b, :n], hidden, 0.5, bias[0, :, :m, :n])[0]
    assert_near(output, arranged(expected, result or inputs))
    assert lse.shape == (0,)


def test_a_single_token_ignores_the_mode_and_out_is_filled():
    q, k, v = torch.randn(2, 1, 2, 8), *torch.randn(2, 2, 5, 2, 8)
    mask = torch.tensor([[0, 1, 0, 0, 1], [1, 0, 0, 0, 0]], dtype=torch.uint8)
    out = [torch.zeros(2, 1, 8, 2, device="npu").mT, ones(1)]
    options = {"num_heads": 2, "input_layout": "BSND", "sparse_mode": 2, "next_tokens": 0}
    results = infer.out(*on_npu((q, k, v)), atten_mask=mask.npu(), **options, out=out)
    assert results[0] is out[0] and results[1] is out[1] and out[1].item() == 1
    assert_near(
        out[0], torch.stack([attend(*x, hidden.bool())[0] for *x, hidden in zip(q, k, v, mask, strict=True)])
    )


@pytest.mark.parametrize("layout", LAYOUTS.split())
@pytest.mark.parametrize("with_lse", [False, True])
def test_the_operators_that_only_allocate(layout, with_lse):
    inputs = layout.partition("_")[0]
    q, k, v = (arranged(ones(1, 5, heads, width), inputs) for heads, width in ((4, 8), (2, 8), (2, 6)))
    options = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": layout, "softmax_lse_flag": with_lse}
    lengths = {"actual_seq_lengths": [5], "actual_seq_lengths_kv": [5]}
    expected = infer(q, k, v, **options, **lengths)
    for version, renamed in (("", dict), ("_v2", in_second_version)):
        name = f"npu_fused_infer_attention_score{version}"
        out = getattr(torch_npu, f"_{name}_infer_output")(q, v, **renamed(options))
        given = renamed(options | lengths)
        workspace = getattr(torch_npu, f"_{name}_get_max_workspace")(q, k, v, **given)
        assert workspace.dtype == torch.uint8 and workspace.is_npu and workspace.numel() > 0
        getattr(torch_npu, name).out(q, k, v, **given, workspace=workspace, out=out)
        torch.testing.assert_close(out, expected, rtol=0, atol=0)


def test_asking_for_a_workspace_launches_nothing():
    x, graph = ones(1, 4, 8), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        torch_npu._npu_fused_infer_attention_score_get_max_workspace(x, x, x)
        x.neg_()
    assert len(graph._graph.launches()) == 1


@pytest.mark.parametrize("rank", [3, 4, 5])
@pytest.mark.parametrize(
    ("mode", "given", "meant"),
    [
        (0, (2, 1, 32), (1, 1, 2, 32)),
        (0, (1,), (1, 1, 1, 1)),
        (1, (1, 3, 64), (3, 64, 1, 1)),
        (2, (2,), (1, 1, 2, 1)),
        (3, (3, 2, 64), None),
    ],
)
def test_an_int8_cache(rank, mode, given, meant):
    q, codes = torch.randn(3, 4, 1, 32).bfloat16(), torch.randint(-128, 128, (2, 6, 32, 2, 32)).char()
    table, lengths = torch.randperm(6).view(3, 2).int(), [64, 1, 37]
    scales, offsets = torch.rand(2, *given) / 64, torch.randn(2, *given) * 9
    arrange = CACHES[rank] if rank < 5 else lambda x: x.transpose(1, 2)[:, :, None]
    tensors = on_npu((q, *map(arrange, codes)))
    options = {"block_table": table.npu(), "actual_seq_lengths_kv": lengths, "input_layout": "BNSD"}
    options |= {"num_heads": 4, "num_key_value_heads": 2, "block_size": 32}

    def as_meant(steps):
        return steps.view(meant) if meant else steps.mT[..., None]

    k, v = (
        (x[table].flatten(1, 2).double() + as_meant(offset)) * as_meant(scale)
        for x, scale, offset in zip(codes, scales, offsets, strict=True)
    )
    expected = [attend(q[b].transpose(0, 1), k[b, :n], v[b, :n])[0] for b, n in enumerate(lengths)]
    scales, offsets = on_npu((scales, offsets))
    first, second = {}, {}
    for name, scale, offset in zip(("key", "value"), scales, offsets, strict=True):
        first |= {f"{name}_antiquant_scale": scale, f"{name}_antiquant_offset": offset}
        first |= {f"{name}_antiquant_mode": mode}
        second |= {
            f"dequant_scale_{name}": scale,
            f"dequant_offset_{name}": offset,
            f"{name}_quant_mode": mode,
        }
    calls = [(infer, first), (infer_v2, second)]
    if mode < 2:
        calls.append(
            (infer, {"antiquant_scale": scales, "antiquant_offset": offsets, "antiquant_mode": mode})
        )
    for call, steps in calls:
        assert_near(call(*tensors, **options, **steps)[0], torch.stack(expected).transpose(1, 2))


def test_a_sink_takes_a_share_of_each_softmax():
    (q, k, v), sink = torch.randn(3, 5, 2, 8), torch.randn(2)
    lengths = {"actual_seq_lengths": [5], "actual_seq_lengths_kv": [5]}
    output, _ = infer_v2(
        *on_npu((q, k, v)), learnable_sink=sink.npu(), num_heads=2, input_layout="TND", **lengths
    )
    plain, lse = attend(q, k, v)
    assert_near(output, plain * (lse - sink[:, None]).sigmoid())


@pytest.mark.parametrize("masked", [False, True])
def test_prompt_attention_looks_ahead_only_without_a_mask(masked):
    (q, k, v), bias = torch.randn(3, 1, 5, 2, 8), torch.randn(1, 2, 5, 5)
    given = on_npu({"pse_shift": bias, "atten_mask": torch.zeros(5, 5).bool() if masked else None})
    output = torch_npu.npu_prompt_flash_attention(
        *on_npu((q, k, v)), **given, num_heads=2, scale_value=0.3, input_layout="BSND"
    )
    assert_near(
        output[0], attend(q[0], k[0], v[0], hidden_by(2, 5, 5, 0, 0) if masked else None, 0.3, bias[0])[0]
    )


def decode(**options):
    given = {"query": ones(2, 2, 8), "key": ones(4, BLOCK, 16), "value": ones(4, BLOCK, 16), "num_heads": 2}
    given |= {"block_table": ones(2, 2, dtype=torch.int32), "block_size": BLOCK, "input_layout": "TND"}
    return infer(**given | {"actual_seq_lengths": [1, 2], "actual_seq_lengths_kv": [20, 3]} | options)


def write(slots=(0, 1), **options):
    cache = ones(2, BLOCK, 2, 8)
    scatter(ones(2, 2, 8), ones(2, 2, 8), cache, cache.clone(), torch.tensor(slots, device="npu"), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: decode(input_layout="SBH"), "input_layout must be one of"),
        (lambda: decode(input_layout="BSND"), "query must have 4 dimensions"),
        (lambda: decode(num_heads=0), "positive multiple"),
        (lambda: decode(query_rope=ones(2, 2, 4)), "come together"),
        (lambda: decode(key=ones(64, 16)), "3 to 5 dimensions"),
        (lambda: decode(key=ones(4, 2, BLOCK, 8), query=ones(2, 1, 16), input_layout="BSH"), "BNSD or TND"),
        (lambda: decode(key=ones(4, BLOCK, 24)), "query's width"),
        (lambda: decode(value=ones(3, BLOCK, 16)), "same tokens"),
        (lambda: decode(block_size=8), "multiple of 16"),
        (lambda: decode(block_size=32), "hold 16 tokens"),
        (lambda: decode(block_table=ones(2, 2, dtype=torch.int64)), "must be int32"),
        (lambda: decode(block_table=ones(3, 2, dtype=torch.int32)), "a row for each"),
        (lambda: decode(actual_seq_lengths=[1, 1]), "end at the 2 queries"),
        (lambda: decode(actual_seq_lengths_kv=None), "is required"),
        (lambda: decode(actual_seq_lengths_kv=[33, 1]), "room for 32"),
        (lambda: decode(sparse_mode=3), "needs an atten_mask"),
        (lambda: decode(sparse_mode=3, atten_mask=ones(8, 8).bool()), "2048"),
        (lambda: decode(sparse_mode=1, atten_mask=ones(8, 8).bool()), "does not cover"),
        (lambda: decode(sparse_mode=5), "sparse_mode must be"),
        (lambda: decode(quant_scale2=ones(3)), "one for each channel"),
        (lambda: decode(key_antiquant_scale=ones(1)), "takes none otherwise"),
        (lambda: decode(out=[ones(2, 2, 8)]), "out must hold 2"),
        (lambda: decode(out=[ones(2, 16), ones(1)]), r"out\[0\] must be"),
        (lambda: write(), "which is the default"),
        (lambda: write(cache_mode="norm"), "'Norm', None or 'PA_NZ'"),
    ],
)
def test_what_the_kernels_check_raises_at_the_call(call, message):
    with pytest.raises(RuntimeError, match=f"(?s){message}.*ERR01"):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: decode(block_table=ones(2, 2, dtype=torch.int32) * 4), "the block 4, but the cache has 4"),
        (lambda: write([0, 32], cache_mode="Norm"), "holds 32, but the cache has 32 slots"),
    ],
)
def test_bad_places_raise_at_the_next_synchronization(call, message):
    call()
    with pytest.raises(RuntimeError, match=message):
        torch.npu.synchronize()


def test_a_captured_call_takes_new_lengths_and_refuses_new_shapes():
    values = torch.randn(4, BLOCK, 16, device="npu").half()
    graph = torch.npu.NPUGraph()
    table, query, key = ones(2, 2, dtype=torch.int32), ones(2, 2, 8), ones(4, BLOCK, 16)
    with torch.npu.graph(graph):
        output, _ = decode(query=query, key=key, value=values, block_table=table)
    place = graph._graph.launches().index("npu::npu_fused_infer_attention_score")
    graph._graph.rebind(place, "actual_seq_lengths_kv", [1, 2])
    for name, value, message in [
        ("softmax_lse_flag", True, "would change the shape"),
        ("actual_seq_lengths_kv", [1, 99], "room for 32"),
        ("scale", "large", "must be float"),
        ("lengths", [1], "no argument 'lengths'"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            graph._graph.rebind(place, name, value)
    graph.replay()
    assert_near(output.flatten(1), torch.stack([values[1, :1].mean(0), values[1, :2].mean(0)]).cpu())


def step(cache, tokens, slots, table, lengths):
    scatter(tokens, tokens, cache[0], cache[1], slots, cache_mode="Norm")
    key, value = cache.flatten(3)
    options = {"num_heads": 2, "input_layout": "TND", "block_size": BLOCK, "actual_seq_lengths": [1]}
    return infer(tokens, key, value, block_table=table, actual_seq_lengths_kv=lengths, **options)[0]


def check_no_copies_of_a_cache():
    import resource

    def peaks():
        torch.npu.synchronize()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10, torch.npu.max_memory_allocated()

    tokens, table = torch.randn(1, 2, 64, device="npu"), torch.tensor([[3]], device="npu").int()
    small = torch.zeros(8, 2, BLOCK, 2, 64, device="npu").transpose(0, 1)
    step(small, tokens, table[0] * BLOCK, table, [1])
    # 256 MiB, in which keys and values alternate.
    cache = torch.zeros(16384, 2, BLOCK, 2, 64, device="npu").transpose(0, 1)
    before = peaks()
    assert step(cache, tokens, table[0] * BLOCK, table, [1]).allclose(tokens)
    assert all(now - then < 32 << 20 for now, then in zip(peaks(), before, strict=True))

    compiled = torch.compile(lambda *x: scatter(tokens, -tokens, *x, cache_mode="Norm"), fullgraph=True)
    key, value = (torch.zeros(8192, BLOCK, 2, 64, device="npu") for _ in range(2))
    before = peaks()[1]
    compiled(key, value, table[0])
    assert peaks()[1] - before < 32 << 20 and value[0, 3].equal(-tokens[0])


@pytest.mark.host_only("it measures the host's memory")
def test_neither_copies_the_cache():
    code = "from fused import test_inference; test_inference.check_no_copies_of_a_cache()"
    run_on(code, cwd=ROOT / "tests" / "python")


def check_races_on_a_cache():
    cache, tokens = torch.zeros(2, 4, BLOCK, 2, 8, device="npu"), torch.ones(1, 2, 8, device="npu")
    tables = torch.tensor([[[1]], [[2]]], device="npu").int()
    slots = tables[:, 0] * BLOCK

    def on_two_streams(first, second):
        torch.npu.synchronize()
        for index in (first, second):
            with torch.npu.stream(torch.npu.Stream()):
                step(cache, tokens, slots[index], tables[index], [1])
        torch.npu.synchronize()

    on_two_streams(0, 1)
    with pytest.raises(RuntimeError, match=r"(?s)Stream race.*npu_scatter_pa_kv_cache"):
        on_two_streams(1, 1)


def test_streams_race_on_a_cache_only_where_their_rows_meet():
    code = "from fused import test_inference; test_inference.check_races_on_a_cache()"
    run_on(code, "--sanitize", cwd=ROOT / "tests" / "python")


def test_symbolic_lengths_compile_once():
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    cache, tokens = torch.randn(2, 4, BLOCK, 2, 8, device="npu"), torch.randn(1, 2, 8, device="npu")
    table = torch.tensor([[1, 3]], device="npu").int()
    for length, stance in ((5, "default"), (19, "fail_on_recompile")):
        expected = step(cache.clone(), tokens, table[0, :1] * BLOCK, table, [length])
        with torch.compiler.set_stance(stance):
            assert compiled(cache.clone(), tokens, table[0, :1] * BLOCK, table, [length]).equal(expected)
