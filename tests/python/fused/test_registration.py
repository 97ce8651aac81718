import re

import pytest
import torch
from torch.testing._internal.optests import aot_autograd_check
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import torch_npu
from anypu._integration.vendor_ops import operator_of
from fused import table
from fused.checking import on_npu
from fused.samples import NAMES, SAMPLES, UNSAMPLED, group_of_one
from support import blocked_stream

each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=NAMES)


@pytest.fixture(scope="module", autouse=True)
def _communicator():
    with group_of_one():
        yield


def ones(*shape, dtype=None, device="npu"):
    return torch.ones(shape, dtype=dtype, device=device)


def test_the_registered_schemas_are_the_tables():
    namespaces = ("npu::", "atb::", "_C_ascend::")
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith(namespaces)}
    # These compute nothing, and so have no contract.
    others = "format|npugraph_tensor|swapped_memory|npu_change_data_ptr|get_storage_size"
    registered = {name for name in registered if name in table.ROWS or not re.search(others, name)}
    assert registered == {name for name in table.ROWS if name.startswith(namespaces)}
    for name, row in table.ROWS.items():
        assert str(operator_of(name)._schema) == str(torch._C.parse_schema(table.qualified(row["schema"])))
    assert {sample.overload.name for sample in SAMPLES} == table.ROWS.keys() - UNSAMPLED


def test_torch_npu_has_the_packets_themselves():
    """Frameworks call their `.out`, and compare them."""
    names = {name[5:].partition(".")[0] for name in table.ROWS if name.startswith("npu::")}
    assert names <= set(torch_npu.__all__)
    wrapped = {name for name in names if getattr(torch_npu, name) is not getattr(torch.ops.npu, name)}
    assert wrapped == {"npu_fusion_attention"}


def test_each_atb_operator_is_in_one_module():
    from torch_npu.op_plugin.atb._atb_ops import _register_atb_extensions

    _register_atb_extensions()
    for name in {name[5:].partition(".")[0] for name in table.ROWS if name.startswith("atb::")}:
        found = [getattr(module, name) for module in (torch_npu, torch_npu.atb) if hasattr(module, name)]
        assert found == [getattr(torch.ops.atb, name)]
    assert hasattr(torch_npu, "_npu_matmul_add_fp32") and not hasattr(torch_npu.atb, "npu_rms_norm")


def test_the_page_lists_the_table():
    assert table.PAGE.read_text() == table.page_with_the_table(), table.__doc__


def test_dtype_constants():
    rows = table.read("dtypes.tsv")
    assert {row["name"]: int(row["code"]) for row in rows} == dict(torch_npu._C._cd.DType.__members__)
    for row in (row for row in rows if row["torch"] != "-"):
        dtype = getattr(torch, row["name"])
        assert torch_npu.npu_dtype_cast(ones(2), getattr(torch_npu, row["name"])).dtype == dtype
        assert dtype.itemsize * 8 == int(row["bits"])


@pytest.mark.parametrize("sample", [s for s in SAMPLES if s.overload.old_names], ids=lambda s: s.name)
def test_released_keywords(sample):
    old, _, new = sample.overload.old_names.partition("=")
    packet = sample.operator.overloadpacket
    expected = sample.outcome(sample.on_npu())
    for operator in (packet, sample.operator):

        def call(operator=operator, **arguments):
            values = tree_leaves(arguments.pop(new))
            return operator(**arguments, **dict(zip(old.split("+"), values, strict=True)))

        torch.testing.assert_close(sample.outcome(sample.on_npu(), call), expected, rtol=0, atol=0)


@each_sample
def test_opcheck(sample):
    # opcheck's test of the autograd registration knows only PyTorch's own devices.
    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    assert any(map(sample.operator.has_kernel_for_dispatch_key, keys))
    torch.library.opcheck(sample.operator, (), sample.on_npu(), test_utils=["test_schema", "test_faketensor"])

    # Attention's count of scores is 0 in a trace, as the vendor's is, so only tensors can be compared.
    def tensors(**arguments):
        changed = tree_map_only(
            torch.Tensor, torch.clone, {name: arguments[name] for name in sample.overload.written}
        )
        results = tree_leaves((sample.operator(**arguments | changed), changed))
        # The check adds them up in the dtype of the first.
        return sorted(filter(torch.is_tensor, results), key=lambda x: not x.is_floating_point())

    aot_autograd_check(tensors, (), sample.on_npu(), dynamic=True, check_gradients="auto")


@each_sample
def test_queued_under_autocast_and_on_meta(sample):
    torch.manual_seed(1)
    expected, given = sample.outcome(sample.on_npu()), sample.on_npu()
    torch.manual_seed(1)
    with blocked_stream():
        actual = sample.outcome(given, torch.autocast("npu", torch.bfloat16)(sample.operator.__call__))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    abstract = sample.outcome(tree_map_only(torch.Tensor, lambda x: x.to("meta"), sample.arguments))
    for meta, real in zip(abstract, actual, strict=True):
        assert (meta.shape, meta.stride(), meta.dtype) == (real.shape, real.stride(), real.dtype)


@each_sample
def test_exactly_the_written_arguments_change_and_count_a_version(sample):
    arguments = sample.on_npu()
    named = [(name, x) for name, value in arguments.items() for x in tree_leaves(value) if torch.is_tensor(x)]
    before = [(x._version, x.detach().clone()) for _, x in named]
    sample.operator(**arguments)
    for (name, x), (version, values) in zip(named, before, strict=True):
        assert (x._version > version) == (name in sample.overload.written), name
        assert x.equal(values) or name in sample.overload.written, name


@each_sample
def test_cpu_tensors_are_refused(sample):
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        sample.operator(**sample.arguments)


@pytest.mark.parametrize("sample", [s for s in SAMPLES if s.mistakes], ids=lambda s: s.name)
def test_what_the_contract_rules_out_raises_at_the_call(sample):
    for name, value in sample.mistakes:
        with pytest.raises(
            RuntimeError, match=f"(?s)^{sample.overload.name.partition('.')[0]}: .*{name}.*ERR01"
        ):
            sample.operator(**sample.on_npu() | {name: on_npu(value)})


@each_sample
def test_any_wrong_shape_raises_or_is_harmless(sample):
    """Each refusal must come from the operator's own checks, not from the middle of its work."""
    count = sum(isinstance(value, torch.Tensor) for value in tree_leaves(sample.arguments))
    changes = [lambda x: x[1:], lambda x: x[..., 1:], lambda x: x[:0], lambda x: x[0], lambda x: x[None]]
    for index in range(count):
        for change in changes:
            steps = iter([change if at == index else torch.detach for at in range(count)])

            def changed(x, steps=steps):
                step = next(steps)
                return step(x) if x.dim() > 0 and len(x) > 0 else x

            given = tree_map_only(torch.Tensor, changed, sample.on_npu())
            try:
                sample.operator(**given)
                torch.npu.synchronize()
            except IndexError as error:
                assert "imension" in str(error)
            except RuntimeError as error:
                assert "ERR01" in str(error)


def attention(layout="BSND", heads=2, **options):
    x = ones(4, 2, 8) if layout == "TND" else ones(1, 4, 2, 8)
    return torch_npu.npu_fusion_attention(x, x, x, heads, layout, **options)


def grouped(**options):
    return torch_npu.npu_grouped_matmul([ones(4, 3)], [ones(2, 3, 5)], **{"split_item": 2} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: torch_npu.npu_rms_norm(ones(2, 8), ones(4)),
            r"input must have the shape .* with width = \[4\] \(from gamma\), but has \[2, 8\]",
        ),
        (lambda: torch_npu.npu_rms_norm(ones(2, 8), ones(8, device="cpu")), "same device"),
        (lambda: torch_npu.npu_rms_norm(ones(2, 8), ones(8, device="npu:1")), "same device"),
        (lambda: torch_npu.npu_swiglu(ones(2, 7)), r"2\*half@dim.* with dim = -1, but has \[2, 7\]"),
        (lambda: torch_npu.npu_swiglu(ones(2, 8, dtype=torch.int32)), "must be float16"),
        (
            lambda: torch_npu.npu_rotary_mul(ones(2, 8), ones(4), ones(4)),
            r"r1 must have the shape .* pairs = 4 \(from input\)",
        ),
        (lambda: torch_npu.npu_rotary_mul(ones(2, 8), ones(8), ones(8), "Half"), "rotary_mode"),
        (lambda: torch_npu.npu_sign_bits_pack(ones(8, dtype=torch.bfloat16), 1), "float16 or float32"),
        (lambda: torch_npu.npu_sign_bits_pack(ones(8), 0), "must be positive"),
        (lambda: torch_npu.npu_dynamic_mx_quant(ones(8), block_size=16), "multiple of 32"),
        (lambda: torch_npu.npu_dtype_cast(ones(8), torch_npu.uint1), "no PyTorch dtype"),
        (lambda: grouped(group_list=ones(2, dtype=torch.long)), "group_type must be"),
        (lambda: grouped(group_list=[1, 2, 4], group_type=0), "3 groups but 2 weights"),
        (lambda: grouped(group_list=[1, 4], scale=[ones(2, 5)]), "quantized"),
        (lambda: torch_npu.npu_dynamic_mx_quant(ones(7)), "multiple of 2"),
        (
            lambda: torch_npu.npu_cross_entropy_loss(ones(2, 3), ones(2).long(), None, "all"),
            "'mean' or 'sum'",
        ),
        (lambda: attention("NBSD"), "input_layout"),
        (lambda: attention(heads=4), "query must have the shape"),
        (lambda: attention(keep_prob=0), "keep_prob"),
        (lambda: attention(sparse_mode=7), "sparse_mode"),
        (lambda: attention(atten_mask=ones(4, 4)), "bool or uint8"),
        (lambda: attention(atten_mask=ones(1, 1, 1, 4).bool()), "does not fit"),
        (lambda: attention(atten_mask=ones(4, 4).bool(), sparse_mode=3), "2048"),
        (lambda: attention(atten_mask=ones(4, 4).bool(), sparse_mode=5), "needs a prefix"),
        (lambda: attention("TND"), "actual_seq_qlen"),
        (lambda: attention("TND", actual_seq_qlen=[2, 5], actual_seq_kvlen=[2, 4]), "running totals"),
    ],
)
def test_bad_arguments_raise_at_the_call(call, message):
    with pytest.raises(RuntimeError, match=f"(?s){message}.*ERR01"):
        call()


@pytest.mark.parametrize(
    ("call", "values", "message"),
    [
        (lambda x: torch_npu.npu_cross_entropy_loss(ones(2, 3), x), [0, 3], "target 3 is out of range"),
        (lambda x: torch_npu.npu_moe_token_unpermute(ones(2, 3), x), [0, 2], "holds 2"),
        (lambda x: torch_npu.npu_moe_token_unpermute(ones(2, 3), x), [-1, 0], "holds -1"),
        (lambda x: grouped(group_list=x, group_type=0), [3, 2], "running totals"),
        (lambda x: grouped(group_list=x, group_type=0, group_list_type=1), [3, 2], "does not divide 4"),
    ],
)
def test_bad_values_raise_at_the_next_synchronization(call, values, message):
    call(torch.tensor(values, device="npu"))
    with pytest.raises(RuntimeError, match=message):
        torch.npu.synchronize()


def test_missing_gradients_raise():
    x = ones(4, 8).requires_grad_()
    (grad,) = torch.autograd.grad(torch_npu.npu_swiglu(x).sum(), x, create_graph=True)
    (product,) = torch_npu.npu_grouped_matmul([x], [ones(8, 2)], group_type=-1)
    for result in (grad, product):
        with pytest.raises(RuntimeError, match="not implemented"):
            result.sum().backward()


def test_a_missing_operator_is_absent_until_supplied():
    with pytest.raises(AttributeError, match="anypu lacks"):
        torch_npu.npu_own_mish  # noqa: B018
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        library.define("npu_own_mish(Tensor self) -> Tensor")
        library.impl("npu_own_mish", torch.nn.functional.mish, "CompositeImplicitAutograd")
        assert torch_npu.npu_own_mish(ones(3)).equal(torch.nn.functional.mish(ones(3)))


def test_compiles_into_one_graph():
    def layer(x, gamma):
        return torch_npu.npu_swiglu(torch_npu.npu_rms_norm(x, gamma)[0])

    inputs = torch.randn(4, 8, device="npu"), ones(8)
    assert torch.compile(layer, backend="aot_eager", fullgraph=True)(*inputs).equal(layer(*inputs))


def test_compiled_attention_never_drops_other_entries_in_backward():
    def layer(x, keep):
        return torch_npu.npu_fusion_attention(x, x, x, 2, "BSND", keep_prob=keep)[0].square().sum()

    x = torch.randn(1, 6, 2, 4, device="npu", requires_grad=True)
    for keep in (1.0, 0.5):
        grads = []
        for function in (layer, torch.compile(layer, backend="aot_eager")):
            torch.manual_seed(1)
            grads += torch.autograd.grad(function(x, keep), x)
        torch.testing.assert_close(*grads)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant):
    def layer(x, table):
        x = torch_npu.npu_rotary_mul(torch_npu.npu_rms_norm(x, table)[0], table, table)
        return torch_npu.npu_swiglu(torch_npu.npu_fusion_attention(x, x, x, 2, "BSND", keep_prob=0.5)[0])

    grads = []
    for function in (layer, lambda *inputs: checkpoint(layer, *inputs, use_reentrant=reentrant)):
        torch.manual_seed(1)
        inputs = [torch.randn(shape, device="npu", requires_grad=True) for shape in ((1, 6, 2, 4), (4,))]
        function(*inputs).sum().backward()
        grads.append([x.grad for x in inputs])
    torch.testing.assert_close(*grads)
