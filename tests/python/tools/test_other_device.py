"""Each tool follows its tensors to a device that is not the current one."""

import copy
import csv
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_npu
from support import blocked_stream

OTHER = torch.device("npu:1")
needs_cpp_kernels = pytest.mark.host_only("gpu/test_compile.py has the same for Triton")


@pytest.fixture(autouse=True)
def _nothing_lands_on_the_current_device():
    torch.compiler.reset()
    torch.npu.init()
    before = torch.npu.memory_stats(0)["allocation.all.allocated"]
    yield
    assert torch.npu.current_device() == 0
    assert torch.npu.memory_stats(0)["allocation.all.allocated"] == before


@needs_cpp_kernels
def test_inductor_queues_behind_that_devices_work():
    double, x = torch.compile(lambda x: x * 2 + 1), torch.zeros(9000, device=OTHER)
    double(x)
    with torch.npu.device(OTHER), blocked_stream(), torch.npu.device(0):
        result = double(x.fill_(3))
    assert_close(result, torch.full((9000,), 7.0, device=OTHER))


@pytest.mark.parametrize("backend", [pytest.param("inductor", marks=needs_cpp_kernels), "npugraphs", "npu"])
def test_one_function_spans_two_devices_and_the_host(backend):
    def program(x, bias):
        return (x * 2).to("npu:2").sin() + bias.to("npu:2"), (x + 1).cpu() * bias

    compiled = torch.compile(program, backend=backend)
    for _ in range(3):
        x, bias = torch.randn(9000, device=OTHER), torch.randn(9000)
        assert_close(compiled(x, bias), program(x, bias))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(11, 16), nn.Embedding(8, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
        self.head = nn.Linear(16, 11)

    def forward(self, tokens):
        length = tokens.size(1)
        x = self.words(F.pad(tokens[:, :-1], (1, 0))) + self.places(
            torch.arange(length, device=tokens.device)
        )
        future = ~torch.ones(length, length, dtype=torch.bool, device=tokens.device).tril()
        return F.cross_entropy(
            self.head(self.layer(x, future, is_causal=True)).flatten(0, 1), tokens.flatten()
        )


@needs_cpp_kernels
def test_a_transformer_with_dropout_and_a_causal_mask_trains_compiled():
    model, tokens = Decoder().to(OTHER), torch.randint(11, (4, 8), device=OTHER)
    compiled, optimizer = torch.compile(model, fullgraph=True), torch.optim.Adam(model.parameters(), 0.02)
    assert compiled(tokens) != compiled(tokens)
    for _ in range(40):
        optimizer.zero_grad()
        compiled(tokens).backward()
        optimizer.step()
    # Guessing would give log(11). The eager model on the CPU is the judge.
    assert model.cpu().eval()(tokens.cpu()) < 0.5


def test_npugraphs_replays_new_inputs(caplog):
    double = torch.compile(lambda x: x * 2 + 1, backend="npugraphs")
    assert [double(torch.full((3,), float(n), device=OTHER))[0].item() for n in range(3)] == [1, 3, 5]
    assert "skipping" not in caplog.text


def test_a_graphed_module_gives_the_eager_values_and_gradients():
    eager = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(OTHER)
    graphed = torch.npu.make_graphed_callables(copy.deepcopy(eager), (torch.zeros(4, 8, device=OTHER),))
    for batch in torch.randn(3, 4, 8, device=OTHER):
        outputs = [(model(batch), list(model.parameters())) for model in (eager, graphed)]
        assert_close(*((y, torch.autograd.grad(y.sum(), weights)) for y, weights in outputs))


def test_a_graphed_callable_may_not_span_devices():
    with pytest.raises(RuntimeError, match="must stay on one device"):
        torch.npu.make_graphed_callables(lambda x: x.to("npu:2"), (torch.ones(2, device=OTHER),))


def test_a_capture_that_recorded_nothing_warns_and_one_on_that_devices_stream_works():
    x = torch.ones(9, device=OTHER)
    with pytest.warns(UserWarning, match="graph is empty"), torch.npu.graph(torch.npu.NPUGraph()):
        x * 2
    with torch.npu.graph(graph := torch.npu.NPUGraph(), stream=torch.npu.Stream(OTHER)):
        y = x * 2
    x.fill_(5)
    graph.replay()
    assert y.tolist() == [10] * 9


@pytest.mark.parametrize("name", [name for name in torch_npu.optim.__all__ if "Base" not in name])
def test_fused_optimizers_and_the_scaler_agree_with_another_device(name):
    def train(device):
        weight = torch.arange(6.0, device=device).view(2, 3).requires_grad_()
        optimizer, scaler = getattr(torch_npu.optim, name)([weight], lr=0.1), torch.npu.amp.GradScaler(4.0)
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight

    with torch.npu.device(2):
        expected = train("npu")
    assert_close(train(OTHER), expected.to(OTHER))


def test_checkpoints_and_copies_stay_there(tmp_path):
    x = torch_npu.npu_format_cast(torch.ones(2, 2, 2, 2, device=OTHER), torch_npu.Format.ND)
    torch.save(x, file := io.BytesIO())
    torch_npu.utils.save_async(x, tmp_path / "x.pt").result()
    for y in (torch.load(io.BytesIO(file.getvalue())), torch.load(tmp_path / "x.pt"), copy.deepcopy(x)):
        assert_close(y, x)
        assert torch_npu.get_npu_format(y) == torch_npu.Format.ND


@pytest.mark.skipif(torch.__version__ < "2.12", reason="a device timeline needs PyTorch 2.12")
def test_the_profiler_waits_for_that_devices_work(tmp_path):
    x, profiler = torch.ones(100, 100, device=OTHER), torch_npu.profiler
    with profiler.profile(on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path))):
        with torch.npu.device(OTHER):
            torch.npu._sleep(200_000_000)
        x @ x
    [table] = tmp_path.rglob("kernel_details.csv")
    assert ("1", "mm") in [
        (row["Device_id"], row["Type"]) for row in csv.DictReader(table.read_text().splitlines())
    ]
