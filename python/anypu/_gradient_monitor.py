"""Watches gradients for the jumps that silent data corruption leaves. The decisions are made in C++."""

import functools
import itertools
import json
import logging
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ._checked_products import CheckedProducts
from ._native import C

_POLL_SECONDS = 10
_PASSES_BEFORE_MISSED = 20
# The vendor's name, so that its logging settings apply.
logger = logging.getLogger("torch_npu.silent_check")
_ordinals = itertools.count()


class Anomaly(NamedTuple):
    """`value` is the square of the gradient's largest magnitude. `time` is by the rank's own clock."""

    rank: int
    source: str
    time: float
    value: float
    previous: float
    mean: float
    seen: int
    learned: int

    def __str__(self) -> str:
        return (
            f"{self.source} on rank {self.rank}: value {self.value:g} after {self.previous:g}, "
            f"mean {self.mean:g}, {self.seen} samples seen, {self.learned} learned"
        )


class _Samples(NamedTuple):
    sources: list[str]
    # Each source's least and greatest element, on the CPU once `arrived` has passed.
    extremes: torch.Tensor
    arrived: Any


def _in_job() -> bool:
    return dist.is_available() and dist.is_initialized()


def _log(level: int, rank: int, text: str) -> None:
    kind = "Warning" if level >= logging.WARNING else "Event"
    logger.log(level, "[%s][%s] [Rank %d]: %s", kind, time.strftime("%Y-%m-%d %H:%M:%S"), rank, text)


class GradientMonitor:
    """Watches a model's gradients until `close`, on any device, and never makes the host wait for it.

    Attributes:
        anomalies: Those that were counted, on any rank.
        alarms: For each alarm, the anomalies that made it up.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        raise_on_alarm: bool = False,
        clock: Callable[[], float] = time.monotonic,
        **settings: int | bool,
    ) -> None:
        """`settings` are the keys of NPU_ASD_CONFIG, and `clock` gives seconds. Ranks must create their
        monitors in the same order."""
        parsed = C.numerics.DetectorSettings()
        if complaints := parsed.read(",".join(f"{key}:{value}" for key, value in settings.items())):
            raise ValueError("; ".join(complaints))
        self._start(model, parsed, raise_on_alarm, clock)

    def _start(
        self, model: torch.nn.Module, settings: Any, raise_on_alarm: bool, clock: Callable[[], float]
    ) -> None:
        self.anomalies: list[Anomaly] = []
        self.alarms: list[list[Anomaly]] = []
        self._model, self._raises, self._clock = model, raise_on_alarm, clock
        self._detector = C.numerics.Detector(settings)
        self._fresh: dict[torch.device, tuple[list[str], list[torch.Tensor]]] = {}
        self._in_flight: deque[_Samples] = deque()
        self._pass = -1
        self._passes = self._records_read = 0
        self._key = f"anypu/silent_check/v1/{next(_ordinals)}"
        self._polled = clock()
        self._checked: CheckedProducts | None = None

        eligible = [(name, p) for name, p in model.named_parameters() if p.dim() >= 2 and p.requires_grad]
        if not eligible or any(parameter.dtype == torch.float16 for _, parameter in eligible):
            why = (
                "float16 gradients overflow in normal training" if eligible else "no weight needs a gradient"
            )
            warnings.warn(f"Gradient monitoring is off for {type(model).__name__}: {why}.", stacklevel=3)
            eligible = []
        watched = {
            f"{name.removesuffix('.weight')}_backward": parameter
            for name, parameter in eligible[:: settings.grad_sample_interval]
        }
        self._unheard = set(watched)
        self._hooks = [self._watch(source, parameter) for source, parameter in watched.items()]

    def _watch(self, source: str, parameter: Any) -> Any:
        # A sharded parameter gets only its reduced gradient. Others are seen before ranks mix theirs.
        if hasattr(parameter, "to_local"):
            return parameter.register_post_accumulate_grad_hook(
                lambda p: self._sample(source, p, p.grad.to_local())
            )
        return parameter.register_hook(functools.partial(self._sample, source, parameter))

    def _sample(self, source: str, parameter: Any, gradient: torch.Tensor | None) -> None:
        # Fused accumulation writes to main_grad, and hands autograd a placeholder.
        if gradient is None or getattr(parameter, "grad_added_to_main_grad", False):
            gradient = getattr(parameter, "main_grad", None)
        if gradient is not None and gradient.is_sparse:
            gradient = gradient._values()
        if gradient is None or gradient.numel() == 0 or gradient.is_complex():
            return
        if self._pass != (current := torch._C._current_graph_task_id()):
            self._pass = current
            torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)
        gradient = gradient.detach()
        sources, extremes = self._fresh.setdefault(gradient.device, ([], []))
        sources.append(source)
        extremes.extend(
            (gradient.mT if gradient.dim() == 2 and gradient.stride(0) == 1 else gradient).aminmax()
        )

    def _end_pass(self) -> None:
        fresh, self._fresh = self._fresh, {}
        for device, (sources, extremes) in fresh.items():
            self._unheard.difference_update(sources)
            on_host = torch.stack(extremes).to("cpu", non_blocking=True)
            arrived = (
                None if device.type == "cpu" else torch.accelerator.current_stream(device).record_event()
            )
            self._in_flight.append(_Samples(sources, on_host, arrived))
        self._passes += 1
        if self._passes == _PASSES_BEFORE_MISSED and self._unheard:
            warnings.warn(
                f"Gradient monitoring has seen no gradient for {sorted(self._unheard)}.", stacklevel=1
            )
        self._judge(wait=False)

    def flush(self) -> None:
        """Waits for the samples that are still on the device, and reads what other ranks have reported."""
        self._judge(wait=True)

    def close(self) -> None:
        """Flushes, and stops watching."""
        for hook in self._hooks:
            hook.remove()
        try:
            self.flush()
        finally:
            self._end_checksum_period()

    def _judge(self, wait: bool) -> None:
        now = self._clock()
        alarms_before = len(self.alarms)
        while self._in_flight:
            sources, extremes, arrived = self._in_flight[0]
            if arrived is not None and not arrived.query():
                if not wait:
                    break
                arrived.synchronize()
            self._in_flight.popleft()
            for source, (low, high) in zip(sources, extremes.view(-1, 2).tolist(), strict=True):
                if found := self._detector.observe(source, max(low * low, high * high), now):
                    self._report(*found)
        if (wait or now - self._polled >= _POLL_SECONDS) and _in_job():
            self._polled = now
            self._read_other_ranks()
        if not self._detector.in_checksum_period(now):
            self._end_checksum_period()
        if len(self.alarms) > alarms_before:
            if self._detector.begin_checksum_period(now) and self._checked is None:
                self._checked = CheckedProducts(self._model)
            if self._raises:
                raise RuntimeError(
                    "Silent data corruption is suspected: " + "; ".join(map(str, self.alarms[-1]))
                )

    def _report(self, counted: Any, alarm: Any) -> None:
        rank = dist.get_rank() if _in_job() else 0
        self._record(rank, counted, alarm, log=True)
        if _in_job():
            store = dist.distributed_c10d._get_default_store()
            store.set(f"{self._key}/{store.add(self._key, 1)}", json.dumps([rank, counted, alarm]))

    def _read_other_ranks(self) -> None:
        store = dist.distributed_c10d._get_default_store()
        while store.check([key := f"{self._key}/{self._records_read + 1}"]):
            self._records_read += 1
            rank, counted, alarm = json.loads(store.get(key))
            if rank != dist.get_rank():
                self._record(rank, counted, alarm, log=dist.get_rank() == 0)

    def _record(self, rank: int, counted: Any, alarm: Any, log: bool) -> None:
        self.anomalies.append(Anomaly(rank, *counted))
        if log:
            _log(logging.INFO, rank, f"Gradient anomaly in {self.anomalies[-1]}")
        if alarm:
            self.alarms.append([Anomaly(rank, *fields) for fields in alarm])
            if log:
                lines = "".join(f"\n  {anomaly}" for anomaly in self.alarms[-1])
                _log(logging.WARNING, rank, f"Silent data corruption is suspected.{lines}")

    def _end_checksum_period(self) -> None:
        checked, self._checked = self._checked, None
        if checked is None:
            return
        checked.stop()
        text = f"{checked.faults} of {checked.products} checked matrix products were wrong."
        _log(logging.WARNING if checked.faults else logging.INFO, dist.get_rank() if _in_job() else 0, text)
