import warnings
from dataclasses import dataclass

from torch.profiler import ProfilerAction

from ..utils._error_code import ErrCode, prof_error

__all__ = ["ProfilerAction", "Schedule"]


@dataclass(eq=False)
class Schedule:
    """As on a card, a bad number warns and gives way to the least valid one."""

    wait: int
    active: int
    warmup: int = 0
    repeat: int = 0
    skip_first: int = 0
    skip_first_wait: int = 0

    def __post_init__(self) -> None:
        for name, count in list(vars(self).items()):
            least = int(name == "active")
            if not isinstance(count, int) or (count < least and name != "skip_first_wait"):
                warnings.warn(f"{name} must be a whole number from {least}, not {count!r}.", stacklevel=3)
                setattr(self, name, least)

    def __call__(self, step: int) -> ProfilerAction:
        if step < 0:
            raise ValueError(f"A step cannot be negative, as {step} is" + prof_error(ErrCode.VALUE))
        period = self.wait + self.warmup + self.active
        cycle, place = divmod(step - self.skip_first + (self.wait if self.skip_first_wait else 0), period)
        if step < self.skip_first or place < self.wait or 0 < self.repeat <= cycle:
            return ProfilerAction.NONE
        if place < period - self.active:
            return ProfilerAction.WARMUP
        return ProfilerAction.RECORD if place < period - 1 else ProfilerAction.RECORD_AND_SAVE
