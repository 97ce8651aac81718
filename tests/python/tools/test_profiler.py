import csv
import itertools
import json
import threading

import pytest
import torch

import torch_npu
from support import blocked_stream
from torch_npu.profiler import dynamic_profile
from torch_npu.profiler.profiler import analyse
from torch_npu.profiler.scheduler import Schedule
from torch_npu.utils.profiler import Profile, Singleton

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
    assert json.loads((folder / "profiler_metadata.json").read_text()) == {
        "job": "test",
        "trace_id": profile.get_trace_id(),
    }
    assert json.loads((output / "trace_view.json").read_text())["traceEvents"]
    products = [float(row["Duration(us)"]) for row in tables["kernel_details"] if row["Type"] == "mm"]
    [statistic] = [row for row in tables["op_statistic"] if row["OP Type"] == "mm"]
    assert len(products) == 2 and float(statistic["Total Time(us)"]) == pytest.approx(sum(products), abs=0.01)
    assert [row["Step"] for row in tables["step_trace_time"]] == ["2", "3"]
    assert all(0 < float(row["Computing"]) <= float(row["Stage"]) for row in tables["step_trace_time"])
    shapes = {row["Name"]: row["Input Shapes"] for row in tables["operator_details"]}
    assert shapes["aten::mm"] == "100,100;100,100" and "'=SUM(1,2)" in shapes
    assert tables["memory_record"] and len(tables["task_time"]) == len(tables["kernel_details"])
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


def operators_in(folder):
    [table] = folder.rglob("operator_details.csv")
    return [row["Name"] for row in csv.DictReader(table.read_text().splitlines())]


def test_raw_records_are_analysed_later(tmp_path, capsys):
    profiler, x = torch_npu.profiler, torch.ones(100, 100, device="npu")
    handler = profiler.tensorboard_trace_handler(str(tmp_path), analyse_flag=False)
    for activities in (None, [profiler.ProfilerActivity.CPU]):
        with profiler.profile(activities=activities, on_trace_ready=handler):
            x @ x
    assert not list(tmp_path.rglob("*.csv"))
    both, host_only = sorted(tmp_path.iterdir())
    (tmp_path / "a_cards_ascend_pt").mkdir()
    analyse(str(both))
    assert "aten::mm" in operators_in(both) and not list(host_only.rglob("*.csv"))
    analyse(str(tmp_path), export_type="text")
    assert "aten::mm" in operators_in(host_only)
    assert [path.parents[1] for path in tmp_path.rglob("kernel_details.csv")] == [both]
    assert "Only the toolkit" in capsys.readouterr().err
    analyse(str(tmp_path / "nowhere"))
    assert "no profile in" in capsys.readouterr().err


def test_the_work_path_gets_the_records_of_any_profile(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_WORK_PATH", str(tmp_path / "work"))
    profile = torch_npu.profiler.profile(custom_trace_id_callback=lambda: "first")
    profile.set_custom_trace_id_callback(lambda: 'say "second"')
    assert profile.get_trace_id() == ""
    profile.start()
    torch.ones(9000, device="npu")
    profile.stop()
    profile.export_chrome_trace(str(tmp_path / "work" / "trace.json"))
    assert json.loads((tmp_path / "work" / "trace.json").read_text())["traceEvents"]
    analyse(str(tmp_path / "work" / "profiling_data"))
    assert "aten::ones" in operators_in(tmp_path) and profile.get_trace_id() == 'say "second"'


@pytest.mark.filterwarnings("ignore:Profiler won't be using warmup")
def test_schedules_are_pytorchs():
    names = "wait", "active", "warmup", "repeat", "skip_first", "skip_first_wait"
    for counts in itertools.product((0, 2), (1, 3), (0, 1), (0, 2), (0, 3), (0, 1)):
        ours, theirs = Schedule(*counts), torch.profiler.schedule(**dict(zip(names, counts, strict=True)))
        assert [*map(ours, range(20))] == [*map(theirs, range(20))]
    with pytest.warns(UserWarning, match="active must be"):
        assert Schedule(0, -1).active == 1


def test_a_thread_joins_the_profile_and_its_ranges_nest(tmp_path):
    profiler, mstx, depths = torch_npu.profiler, torch.npu.mstx, []

    @mstx.annotate()
    def in_thread():
        depths.extend(
            [mstx.range_push("outer"), mstx.range_push("inner"), mstx.range_push("apart", domain="other")]
        )
        depths.extend([mstx.range_pop("other"), mstx.range_pop(), mstx.range_pop(), mstx.range_pop()])

    def join():
        profiler.profile.enable_profiler_in_child_thread()
        in_thread()
        profiler.profile.disable_profiler_in_child_thread()

    with (
        profiler.profile(on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path))),
        mstx.annotate("block"),
    ):
        mstx.mark("mark")
        mstx.range_end(mstx.range_start("range"))
        thread = threading.Thread(target=join)
        thread.start()
        thread.join(60)
    assert depths == [0, 1, 0, 0, 1, 0, -1]
    assert {"in_thread", "outer", "inner", "apart", "block", "mark", "range"} <= set(operators_in(tmp_path))


@pytest.mark.filterwarnings("ignore:Profiler won't be using warmup")
def test_a_running_job_is_profiled_when_its_file_says(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_profile, "_job", dynamic_profile._Job())

    def take_steps(numbers):
        for number in numbers:
            torch.npu.mstx.mark(f"step {number}")
            dynamic_profile.step()

    def configure(folder, **options):
        file = tmp_path / "profiler_config.json"
        options |= {"prof_dir": str(tmp_path / folder), "analyse": True}
        file.write_text(json.dumps(json.loads(file.read_text()) | options))

    def steps_in(folder):
        return [name for name in operators_in(tmp_path / folder) if name.startswith("step")]

    dynamic_profile.init(str(tmp_path))
    dynamic_profile.set_state({"cur_step": 10})
    take_steps([10])
    configure("first", start_step=13, warmup=1, active=2)
    take_steps(range(11, 18))
    assert steps_in("first") == ["step 14", "step 15"]
    configure("second", warmup=0, active=1)
    dynamic_profile.start()
    take_steps([18])
    assert steps_in("second") == ["step 18"]


def test_the_older_profiler_records_one_step_and_exits(tmp_path):
    profile, x = Profile(2, str(tmp_path), "ASCEND_PROFILER"), torch.ones(4, device="npu")
    with pytest.raises(SystemExit):
        for function in (torch.sin, torch.cos, torch.tan):
            Profile().start()
            function(x)
            profile.end()
    assert {"aten::sin", "aten::cos", "aten::tan"} & set(operators_in(tmp_path)) == {"aten::cos"}
    with pytest.raises(RuntimeError, match="in turn"):
        profile.end()
    only = Singleton(list)
    assert only("ab") is only() == ["a", "b"]
