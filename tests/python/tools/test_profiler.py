import csv
import json

import pytest
import torch

import torch_npu
from support import blocked_stream

pytestmark = pytest.mark.skipif(torch.__version__ < "2.12", reason="a device timeline needs PyTorch 2.12")


def test_torch_profiler_shows_when_each_stream_really_ran():
    x, side = torch.ones(200, 200, device="npu"), torch.npu.Stream()
    torch.npu.synchronize()
    with torch.profiler.profile(profile_memory=True) as profile, blocked_stream():
        x @ x
        with torch.npu.stream(side):
            x.sin()
        side.synchronize()
    on_npu = torch.autograd.DeviceType.PrivateUse1
    kernels = {event.name: event for event in profile.events() if event.device_type == on_npu}
    product, sine = kernels["aten::mm"], kernels["aten::sin"]
    assert (product.device_resource_id, sine.device_resource_id) == (0, side.stream_id)
    assert sine.time_range.end <= product.time_range.start < product.time_range.end
    [launch] = [event for event in profile.events() if event.name == "aten::mm" and event is not product]
    assert launch.device_time_total == pytest.approx(product.time_range.elapsed_us())
    assert launch.device_memory_usage >= x.nbytes


def test_the_vendors_folder_holds_real_timings(tmp_path):
    profiler, x = torch_npu.profiler, torch.ones(100, 100, device="npu")
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=1, warmup=1, active=2, repeat=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path), "worker"),
        experimental_config=profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1),
        record_shapes=True,
        profile_memory=True,
    ) as profile:
        profile.add_metadata("job", "test")
        for _ in range(5):
            torch.npu.mstx.mstx_range("=SUM(1,2)")(torch.mm)(x, x).sum().item()
            profile.step()

    [folder] = tmp_path.glob("worker_*_ascend_pt")
    output = folder / "ASCEND_PROFILER_OUTPUT"
    tables = {path.stem: list(csv.DictReader(path.read_text().splitlines())) for path in output.glob("*.csv")}
    assert json.loads((folder / "profiler_metadata.json").read_text()) == {"job": "test"}
    assert json.loads((output / "trace_view.json").read_text())["traceEvents"]
    products = [float(row["Duration(us)"]) for row in tables["kernel_details"] if row["Type"] == "mm"]
    [statistic] = [row for row in tables["op_statistic"] if row["OP Type"] == "mm"]
    assert len(products) == 2 and float(statistic["Total Time(us)"]) == pytest.approx(sum(products), abs=0.01)
    assert [row["Step"] for row in tables["step_trace_time"]] == ["2", "3"]
    assert all(0 < float(row["Computing"]) <= float(row["Stage"]) for row in tables["step_trace_time"])
    shapes = {row["Name"]: row["Input Shapes"] for row in tables["operator_details"]}
    assert shapes["aten::mm"] == "100,100;100,100" and "'=SUM(1,2)" in shapes
    assert tables["memory_record"]
    results = [row for row in tables["operator_memory"] if row["Name"] == "aten::mm"]
    assert len(results) == 2
    assert all(float(row["Size(KB)"]) == 39.5 and float(row["Duration(us)"]) > 0 for row in results)


def test_profiling_mistakes_do_not_raise(capsys):
    with pytest.warns(UserWarning, match="mstx takes"):
        assert torch.npu.mstx.range_start("") == 0
    torch_npu.profiler.profile().export_chrome_trace("trace.txt")
    assert "must end in .json" in capsys.readouterr().err


def test_any_name_of_a_range_stays_text(tmp_path):
    names = ['say "hi"', '", "pid": 7, "x": "']
    profiler = torch_npu.profiler
    with profiler.profile(on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path))):
        for name in names:
            with torch.profiler.record_function(name):
                torch.ones(9000, device="npu")
    [trace] = tmp_path.rglob("trace_view.json")
    found = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    # Newer releases write single quotes themselves.
    is_rewritten = torch.__version__ >= "2.14" and "say 'hi'" in found
    assert {name.replace('"', "'") if is_rewritten else name for name in names} <= found
    rows = csv.DictReader(trace.with_name("operator_details.csv").read_text().splitlines())
    assert set(names) <= {row["Name"] for row in rows}
