from anypu._native import C

from ..distributed import ParallelStore as ParallelStore

ProcessGroupHCCL = C.distributed.ProcessGroupHCCL
ProcessGroupLCCL = C.distributed.ProcessGroupLCCL
