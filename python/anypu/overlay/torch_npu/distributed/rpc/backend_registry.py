"""Registers the `NPU_TENSORPIPE` back end."""

from typing import Any

import torch
import torch.distributed as dist

from anypu._native import C

from ...utils._error_code import unsupported


def _default_options(rpc_timeout: float, init_method: str, **options: Any) -> Any:
    from .options import NPUTensorPipeRpcBackendOptions

    return NPUTensorPipeRpcBackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **options)


def _check_device_maps(name: str, options: Any, group: Any) -> None:
    """Every worker checks every map, so that all of them raise."""
    workers: list[Any] = [None] * group.size()
    mine = (name, C.npu.device_count(), options.devices, options.device_maps)
    dist.all_gather_object(workers, mine, group)
    usable = {
        worker: {torch.device("cpu")}
        | {torch.device("npu", i) for i in range(count) if not devices or torch.device("npu", i) in devices}
        for worker, count, devices, _ in workers
    }
    for source, _, devices, maps in workers:
        named = [(source, device) for device in devices]
        for target, pairs in maps.items():
            if target not in usable:
                raise ValueError(
                    f"{source} has a device map for {target}, which is not one of {list(usable)}"
                )
            named += [(source, device) for device in pairs] + [(target, device) for device in pairs.values()]
        for owner, device in named:
            if device not in usable[owner]:
                raise ValueError(f"The RPC options of {source} name {device}, which {owner} does not offer")


def _start_agent(
    store: dist.Store, name: str, rank: int, world_size: int | None, rpc_backend_options: Any
) -> Any:
    if not hasattr(C.distributed, "make_rpc_agent"):
        raise unsupported("NPU_TENSORPIPE", "this PyTorch came without TensorPipe's headers")
    if not world_size:
        raise unsupported("NPU_TENSORPIPE without a world_size", "workers cannot join a running group")
    rpc: Any = dist.rpc
    group = rpc.backend_registry._init_process_group(store, rank, world_size)
    _check_device_maps(name, rpc_backend_options, group)
    agent = C.distributed.make_rpc_agent(store, name, rank, world_size, rpc_backend_options)
    rpc.api._init_rpc_states(agent)
    # Connecting is slow, and shutdown() allows little time for it.
    rpc.api._all_gather(None, timeout=rpc_backend_options.rpc_timeout)
    group.barrier().wait()
    return agent


def _register(rpc: Any) -> None:
    if hasattr(rpc, "TensorPipeAgent"):
        rpc.backend_registry.register_backend("NPU_TENSORPIPE", _default_options, _start_agent)
        # Registering makes a new enumeration.
        rpc.BackendType = rpc.backend_registry.BackendType
