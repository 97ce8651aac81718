"""The vendor's CSV files, from real timings. Columns that only a card's counters could fill say N/A."""

import collections
import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

_NO_COUNTER = "N/A"
Event = dict[str, Any]


def _write(path: Path, header: str, rows: Iterable[Sequence[object]]) -> None:
    def cell(value: object) -> object:
        # Users name their own ranges, and a spreadsheet would run a name that looks like a formula.
        if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
            return "'" + value
        return round(value, 3) if isinstance(value, float) else value

    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *(map(cell, row) for row in rows)])


def operator_rows(events: Iterable[Any]) -> Iterator[Sequence[object]]:
    for event in events:
        if event.device_type.name == "CPU" and event.name != "[memory]":
            shapes = ";".join(",".join(map(str, shape)) for shape in event.input_shapes or ())
            host = event.self_cpu_time_total, event.cpu_time_total
            device = event.self_device_time_total, event.device_time_total
            yield event.name, shapes, ";".join(event.stack or ()), *host, *device, _NO_COUNTER, _NO_COUNTER


def _kernel_rows(kernels: list[Event]) -> Iterator[Sequence[object]]:
    ends: dict[tuple[int, int], float] = {}
    for kernel in kernels:
        stream, start = (kernel["pid"], kernel["tid"]), kernel["ts"]
        idle = max(start - ends.get(stream, start), 0)
        yield (
            kernel["pid"],
            kernel["name"],
            _kind(kernel),
            _NO_COUNTER,
            start,
            kernel["dur"],
            idle,
            _NO_COUNTER,
        )
        ends[stream] = start + kernel["dur"]


def _kind(kernel: Event) -> str:
    return kernel["name"].rpartition("::")[2].partition(".")[0]


def _statistic_rows(kernels: list[Event]) -> Iterator[Sequence[object]]:
    durations = collections.defaultdict(list)
    for kernel in kernels:
        durations[_kind(kernel)].append(kernel["dur"])
    total = sum(map(sum, durations.values())) or 1
    for kind, times in sorted(durations.items(), key=lambda item: -sum(item[1])):
        spent = sum(times)
        yield (
            kind,
            _NO_COUNTER,
            len(times),
            spent,
            min(times),
            spent / len(times),
            max(times),
            100 * spent / total,
        )


def _busy_time(kernels: Iterable[Event], start: float, end: float) -> float:
    """How much of the period at least one of the kernels, sorted by start, covers."""
    busy = 0.0
    for kernel in kernels:
        first, last = max(kernel["ts"], start), min(kernel["ts"] + kernel["dur"], end)
        if last > first:
            busy, start = busy + last - first, last
    return busy


def _step_rows(kernels: list[Event], trace: list[Event]) -> Iterator[Sequence[object]]:
    if not kernels:
        return
    marks = [event for event in trace if event.get("cat") == "user_annotation"]
    starts = sorted(
        (mark["ts"], mark["name"].partition("#")[2])
        for mark in marks
        if mark["name"].startswith("ProfilerStep#")
    )
    starts = starts or [(kernels[0]["ts"], "")]
    ends = [start for start, _ in starts[1:]] + [max(kernel["ts"] + kernel["dur"] for kernel in kernels)]
    for device in sorted({kernel["pid"] for kernel in kernels}):
        mine = [kernel for kernel in kernels if kernel["pid"] == device]
        for (start, step), end in zip(starts, ends, strict=True):
            computing = _busy_time((k for k in mine if not k["args"]["collective"]), start, end)
            talking = _busy_time((k for k in mine if k["args"]["collective"]), start, end)
            alone, stage = _busy_time(mine, start, end) - computing, max(end - start, 0)
            free = stage - computing - alone
            yield device, step, computing, alone, talking - alone, talking, free, stage, *[_NO_COUNTER] * 3


def _memory_rows(changes: list[Event]) -> Iterator[Sequence[object]]:
    for change in changes:
        totals = (change["args"][name] / 2**20 for name in ("Total Allocated", "Total Reserved"))
        yield "PTA", change["ts"], *totals, f"NPU:{change['args']['Device Id']}"


def _allocation_rows(changes: list[Event], trace: list[Event]) -> list[list[object]]:
    """Each allocation, with the innermost operator that made it, and when it was freed."""
    operators = [event for event in trace if event.get("cat") == "cpu_op"]
    entered: dict[int, list[Event]] = collections.defaultdict(list)
    rows: list[list[object]] = []
    live: dict[int, tuple[list[object], float]] = {}
    for event in sorted(operators + changes, key=lambda event: event["ts"]):
        now, stack, change = event["ts"], entered[event["tid"]], event["args"]
        while stack and stack[-1]["ts"] + stack[-1]["dur"] < now:
            stack.pop()
        if event["name"] != "[memory]":
            stack.append(event)
        elif change["Bytes"] > 0:
            name = stack[-1]["name"] if stack else ""
            rows.append([name, change["Bytes"] / 1024, now, "", "", f"NPU:{change['Device Id']}"])
            live[change["Addr"]] = rows[-1], now
        elif change["Addr"] in live:
            row, since = live.pop(change["Addr"])
            row[3:5] = now, now - since
    return rows


def _task_rows(kernels: list[Event]) -> Iterator[Sequence[object]]:
    for number, kernel in enumerate(kernels):
        start, duration = kernel["ts"], kernel["dur"]
        yield (
            kernel["pid"],
            kernel["name"],
            _NO_COUNTER,
            kernel["tid"],
            number,
            duration,
            start,
            start + duration,
        )


def write_tables(
    folder: Path, operators: Iterable[Sequence[object]], with_device: bool, with_memory: bool
) -> None:
    """Needs the trace in the folder."""
    trace = json.loads((folder / "trace_view.json").read_text(errors="replace"), strict=False)["traceEvents"]
    kernels = sorted(
        (event for event in trace if event.get("cat") == "kernel"), key=lambda event: event["ts"]
    )
    _write(
        folder / "operator_details.csv",
        "Name,Input Shapes,Call Stack,Host Self Duration(us),Host Total Duration(us),"
        "Device Self Duration(us),Device Total Duration(us),"
        "Device Self Duration With AICore(us),Device Total Duration With AICore(us)",
        operators,
    )
    if with_device:
        _write_device_tables(folder, kernels, trace)
    if with_memory:
        _write_memory_tables(folder, trace)


def _write_device_tables(folder: Path, kernels: list[Event], trace: list[Event]) -> None:
    _write(
        folder / "task_time.csv",
        "Device_id,kernel_name,kernel_type,stream_id,task_id,task_time(us),task_start(us),task_stop(us)",
        _task_rows(kernels),
    )
    _write(
        folder / "kernel_details.csv",
        "Device_id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Wait Time(us),Block Num",
        _kernel_rows(kernels),
    )
    _write(
        folder / "op_statistic.csv",
        "OP Type,Core Type,Count,Total Time(us),Min Time(us),Avg Time(us),Max Time(us),Ratio(%)",
        _statistic_rows(kernels),
    )
    _write(
        folder / "step_trace_time.csv",
        "Device_id,Step,Computing,Communication(Not Overlapped),Overlapped,Communication,Free,Stage,Bubble,"
        "Communication(Not Overlapped and Exclude Receive),Preparing",
        _step_rows(kernels, trace),
    )


def _write_memory_tables(folder: Path, trace: list[Event]) -> None:
    header = "Component,Timestamp(us),Total Allocated(MB),Total Reserved(MB),Device Type"
    changes = [event for event in trace if event.get("name") == "[memory]" and event["args"]["Device Type"]]
    _write(folder / "memory_record.csv", header, _memory_rows(changes))
    header = "Name,Size(KB),Allocation Time(us),Release Time(us),Duration(us),Device Type"
    _write(folder / "operator_memory.csv", header, _allocation_rows(changes, trace))
