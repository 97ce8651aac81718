import enum
import warnings
from dataclasses import dataclass

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
HostSystem = enum.Enum("HostSystem", "CPU MEM DISK NETWORK OSRT NUMA")
AiCMetrics = enum.Enum(
    "AiCMetrics",
    "AiCoreNone PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB MemoryAccess "
    "ResourceConflictRatio L2Cache",
)


class ProfilerLevel:
    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"
    Level_none = "Level_none"


class ExportType:
    Text = "text"
    Db = "db"


@dataclass
class _ExperimentalConfig:
    """Chooses a card's hardware counters and file formats. It is stored and has no effect."""

    profiler_level: str = ProfilerLevel.Level0
    aic_metrics: AiCMetrics = AiCMetrics.PipeUtilization
    l2_cache: bool = False
    msprof_tx: bool = False
    mstx: bool = False
    data_simplification: bool = True
    record_op_args: bool = False
    op_attr: bool = False
    gc_detect_threshold: float | None = None
    export_type: str | list[str] = ExportType.Text
    host_sys: list[HostSystem] | None = None
    mstx_domain_include: list[str] | None = None
    mstx_domain_exclude: list[str] | None = None
    sys_io: bool = False
    sys_interconnection: bool = False

    def __post_init__(self) -> None:
        if ExportType.Db in (self.export_type or ()):
            warnings.warn("anypu's profiler writes no database, and exports text instead.", stacklevel=3)


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def supported_ai_core_metrics() -> set[AiCMetrics]:
    return set(AiCMetrics)


def supported_export_type() -> set[str]:
    return {ExportType.Text, ExportType.Db}


def supported_profiler_level() -> set[str]:
    return {ProfilerLevel.Level0, ProfilerLevel.Level1, ProfilerLevel.Level2, ProfilerLevel.Level_none}
