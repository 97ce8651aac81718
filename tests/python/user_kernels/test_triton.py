"""Users' Triton kernels on npu: launches, the stream, graphs and checked memory."""

import inspect
import json

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

from support import ANYPU, blocked_stream, captured, run, run_on, run_plain


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def fetch(source, index):
    return tl.load(source + index)


@triton.jit
def move(source, target, read, write):
    tl.store(target + write, fetch(source, read))


@triton.jit
def gather_rows(table, out, WIDTH: tl.constexpr):
    row = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.load(row + tl.arange(0, WIDTH)))


def line_of(kernel, text):
    lines, first = inspect.getsourcelines(kernel.fn)
    number = first + next(index for index, line in enumerate(lines) if text in line)
    return f"{__file__}:{number} in {kernel.fn.__name__}: "


def failure_of(launch):
    with blocked_stream():
        launch()
    with pytest.raises(RuntimeError) as caught:
        torch.npu.synchronize()
    return str(caught.value)


def test_a_launch_is_queued_and_reads_its_arguments_at_the_call():
    x, y = torch.randn(2, 1000)
    left, right, out = x.npu(), y.npu(), torch.empty(1000, device="npu")
    sizes = [1000]
    with blocked_stream():
        add[lambda meta: (triton.cdiv(sizes[0], meta["BLOCK"]),)](
            left, right, out, 1000, 96, multibuffer=True
        )
        sizes[0] = 0
        allocated = torch.npu.memory_allocated()
        del left
        assert torch.npu.memory_allocated() < allocated
        out *= 2
    assert_close(out.cpu(), 2 * (x + y))


def test_streams_interpret_side_by_side():
    x = torch.arange(4000.0, device="npu")
    outs = [torch.empty_like(x) for _ in range(3)]
    torch.npu.synchronize()
    for block, out in enumerate(outs, 3):
        with torch.npu.stream(torch.npu.Stream()):
            add[(triton.cdiv(4000, block),)](x, x, out, 4000, block)
    torch.npu.synchronize()
    assert all(torch.equal(out, 2 * x) for out in outs)


def test_a_graph_replays_it():
    x, out = torch.zeros(2, 5, device="npu")
    graph, _ = captured(lambda: add[(2,)](x, out, out, 5, BLOCK=4))
    for value in (1, 10):
        x.fill_(value)
        graph.replay()
    assert out.tolist() == [11] * 5


@pytest.mark.parametrize(
    ("read", "write", "text"),
    [
        (6, 0, "a load is out of range: it reaches source[6], and that tensor's storage spans [-2:6]"),
        (-3, 0, "it reaches source[-3]"),
        (2**40, 0, f"it reaches source[{2**40}]"),
        (0, 4, "a store is out of range: it reaches target[4], and that tensor's storage spans [0:4]"),
    ],
)
def test_an_access_out_of_range_names_the_kernels_line(read, write, text):
    source, target = torch.arange(8.0, device="npu")[2:], torch.zeros(4, device="npu")
    message = failure_of(lambda: move[(1,)](source, target, read, write))
    assert text in message and "program (0, 0, 0)" in message and line_of(move, "tl.store") in message
    assert (line_of(fetch, "tl.load") in message) == (write == 0)
    move[(1,)](source, target, -2, 3), move[(1,)](source, target, 5, 0)
    assert target.tolist() == [7, 0, 0, 0]


def test_a_pointer_cannot_stray_into_another_live_tensor():
    source, target, neighbour = (torch.zeros(4, device="npu") for _ in range(3))
    distance = (neighbour.data_ptr() - target.data_ptr()) // 4
    assert f"target[{distance}]" in failure_of(lambda: move[(1,)](source + 1, target, 0, distance))
    assert not neighbour.any()


def test_an_atomic_is_checked_too():
    @triton.jit
    def count(bins, index):
        tl.atomic_add(bins + index, 1)

    bins = torch.zeros(3, dtype=torch.int32, device="npu")
    count[(5,)](bins, 2)
    assert "bins[3]" in failure_of(lambda: count[(1,)](bins, 3))
    assert bins.tolist() == [0, 0, 5]


def test_addresses_from_a_table_must_lie_in_blocks_that_were_live_at_the_launch():
    rows = [torch.full((3,), float(value), device="npu") for value in range(2)]
    table = torch.tensor([row.data_ptr() for row in rows], device="npu")
    out = torch.empty(2, 4, device="npu")
    assert "no live tensor lies at" in failure_of(lambda: gather_rows[(2,)](table, out, 4))
    with blocked_stream():
        gather_rows[(2,)](table, out, 3)
        rows.clear()
    assert out.flatten()[:6].tolist() == [0, 0, 0, 1, 1, 1]
    assert "no live tensor lies at" in failure_of(lambda: gather_rows[(2,)](table, out, 3))


def test_bad_arguments_raise_at_the_call():
    x = torch.ones(4, device="npu")
    with pytest.raises(ValueError, match=r"'source' cannot be accessed from Triton \(cpu tensor\?\)"):
        move[(1,)](torch.ones(4), x, 0, 0)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'write'"):
        move[(1,)](x, x, 0, wirte=0)
    with pytest.raises(TypeError, match="cannot take list as its argument 'read'"):
        move[(1,)](x, x, [0], 0)
    with pytest.raises(ValueError, match="one to three sizes"):
        move[(1, 1, 1, 1)](x, x, 0, 0)
    move[(0,)](x, x, 99, 99)
    move[(1,)](torch.full((1,), 5.0).pin_memory(), x, 0, 1)
    assert x.tolist() == [1, 5, 1, 1]


def test_an_interruption_on_the_calling_thread_is_raised_at_once():
    @triton.constexpr_function
    def interrupt():
        raise KeyboardInterrupt

    @triton.jit
    def interrupted(x):
        interrupt()

    x = torch.ones(1, device="npu")
    torch.npu.synchronize()
    with pytest.raises(KeyboardInterrupt):
        interrupted[(1,)](x)
    with pytest.raises(RuntimeError, match="in interrupted"):
        torch.npu.synchronize()


def test_autotune_tries_each_configuration_and_takes_the_first_valid_one():
    tried = []
    configs = [
        triton.Config({"BLOCK": size}, pre_hook=lambda named: tried.append(named["BLOCK"]))
        for size in (64, 8, 4)
    ]

    @triton.autotune(configs, key=["n"], reset_to_zero=["total"])
    @triton.heuristics({"EVEN": lambda named: named["n"] % named["BLOCK"] == 0})
    @triton.jit
    def summed(x, total, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.static_assert(BLOCK < 64)
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(total, tl.sum(tl.load(x + at) if EVEN else tl.load(x + at, at < n, 0)))

    x, total = torch.arange(20.0, device="npu"), torch.zeros((), device="npu")
    for _ in range(2):
        summed[lambda meta: (triton.cdiv(20, meta["BLOCK"]),)](x, total, 20)
    assert total.item() == 2 * 190 and tried == [64, 8, 4, 8, 8]


def test_the_driver_answers_as_the_vendors_does():
    driver = triton.runtime.driver.active
    assert driver.get_current_target().backend == "npu"
    assert driver.get_active_torch_device() == torch.device("npu", 0)
    cores = driver.utils.get_device_properties(0)
    assert cores["num_vectorcore"] == torch.npu.get_device_properties(0).vector_core_num > 0


def doubled(x):
    out = torch.empty_like(x)
    add[(2,)](x, x, out, len(x), 4)
    return out


@pytest.mark.parametrize(
    ("backend", "fullgraph"), [("eager", True), ("aot_eager", True), ("inductor", False)]
)
def test_torch_compile_runs_it(backend, fullgraph):
    torch.compiler.reset()
    x = torch.randn(7, device="npu")
    assert_close(torch.compile(doubled, backend=backend, fullgraph=fullgraph)(x), 2 * x)


PROGRAM = """
import pytest, torch, triton, triton.language as tl

@triton.jit
def copy_column(source, table, column):
    target = tl.load(table).to(tl.pointer_type(tl.float32))
    at = 4 * tl.arange(0, 4) + column
    tl.store(target + at, tl.load(source + at))

def launch(column):
    copy_column[(1,)](source, table, column)

source, target = torch.ones(4, 4, device="npu"), torch.empty(4, 4, device="npu")
table = torch.tensor([target.data_ptr()]).npu()
"""


def run_program(tmp_path, rest, *options, **variables):
    (tmp_path / "main.py").write_text(PROGRAM + inspect.cleandoc(rest))
    return run_on("import main", *options, cwd=tmp_path, **variables)


def test_the_sanitizer_and_the_report_see_what_was_touched(tmp_path):
    rest = r"""
        side = torch.npu.Stream()
        torch.npu.synchronize()
        with torch.npu.stream(side):
            launch(0)
        launch(1)
        source.sum(), source[:, 2].zero_(), target[:, 3].zero_()
        for racing in (source[:, 0].zero_, target[:, 0].sum, lambda: launch(0)):
            with pytest.raises(RuntimeError, match=r"(?s)copy_column.*main.py:11 in launch"):
                racing()
        torch.npu.synchronize()
        assert target[:, :2].eq(1).all()

        @triton.jit
        def fill_first(out):
            tl.store(out, 1)

        blank = torch.empty(2, device="npu")
        fill_first[(1,)](blank)
        assert str(blank.tolist()) == "[1.0, nan]"
        with torch.npu.graph(torch.npu.NPUGraph()):
            side.wait_stream(torch.npu.current_stream())
            with torch.npu.stream(side):
                fill_first[(1,)](blank)
            with pytest.raises(RuntimeError, match="fill_first"):
                blank.sum()
            torch.npu.current_stream().wait_stream(side)
    """
    result = run_program(tmp_path, rest, "--sanitize", "--report", "r.json", "--expect", "copy_column")
    assert "substitutes: triton (5)" in result.stderr
    [process] = json.loads((tmp_path / "r.json").read_text())["processes"]
    assert [each["operator"] for each in process["substitutes"]] == [
        "triton::copy_column",
        "triton::fill_first",
    ]


def test_tritons_own_variable_changes_nothing_on_npu_and_still_serves_the_cpu(tmp_path):
    rest = """
        launch(2)
        assert target[:, 2].eq(1).all()
        source, target = torch.ones(4, 4), torch.zeros(4, 4)
        table = torch.tensor([target.data_ptr()])
        launch(1)
        assert target.sum() == 4
    """
    result = run_program(tmp_path, rest, "--expect", "triton", TRITON_INTERPRET="1")
    assert "triton (1)" in result.stderr


def test_another_series_of_triton_is_left_alone_and_its_launches_say_so():
    code = """
        import pytest, torch, triton, triton.language as tl, anypu
        triton.__version__ = "3.3.0"
        anypu.npu.enable()
        assert "ascend" not in triton.backends.backends
        tuned = triton.autotune([triton.Config({}, warps) for warps in (1, 2)], [])(tl.sigmoid)
        assert callable(tuned.do_bench)
        for kernel in (tl.sigmoid, tuned):
            with pytest.raises(RuntimeError, match="it takes NumPy and triton 3.7, and this is 3.3.0"):
                kernel[(1,)](torch.ones(1, device="npu"))
    """
    run_plain(code)


def test_with_pinned_memory_open_waits_and_cuda_names_under_the_sanitizer(tmp_path):
    (script := tmp_path / "program.py").write_text("""
import torch, triton, triton.language as tl
from torch_npu.contrib import transfer_to_npu
assert triton.runtime.driver.active.get_current_target().backend == "npu"

@triton.jit
def copy(source, target):
    tl.store(target, tl.load(source))

x, out = torch.full((1,), 3.0, device="npu"), torch.zeros(1, device="npu")
pinned = torch.zeros(1).pin_memory()
pinned.copy_(x, non_blocking=True)
copy[(1,)](pinned, out)
assert out.item() == 3

event = torch.npu.ExternalEvent()
event.wait()
copy[(1,)](x + 1, out)
event.record(torch.npu.Stream())
assert out.item() == 4
""")
    run(ANYPU, "run", "--sanitize", script, HCCL_EVENT_TIMEOUT="20")


def test_asking_the_driver_starts_no_card():
    code = """
        import torch, triton
        driver = triton.runtime.driver.active
        assert driver.utils.get_device_properties(0)["num_aicore"] == 20 and driver.get_current_target()
        assert not torch.npu.is_initialized()
    """
    run_on(code)
