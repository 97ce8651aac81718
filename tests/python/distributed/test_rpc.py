"""RPC between two workers, where the caller's npu:0 is the other's npu:1."""

import os

import pytest
import torch
from torch.distributed import autograd, rpc

from distributed.ranks import PATIENCE, Ranks


def options(**keywords):
    from torch_npu.distributed.rpc.options import NPUTensorPipeRpcBackendOptions

    return NPUTensorPipeRpcBackendOptions(**keywords)


def start(store, maps):
    os.environ["TP_SOCKET_IFNAME"] = "lo"
    rank = int(os.environ["RANK"])
    chosen = options(
        init_method=f"file://{store}",
        rpc_timeout=PATIENCE / 2,
        device_maps={} if rank else maps,
        num_worker_threads=4,
    )
    rpc.init_rpc(["caller", "other"][rank], rpc.BackendType.NPU_TENSORPIPE, rank, 2, chosen)


def start_with_bad_maps(folder):
    for reason, maps in {"npu:5": {"other": {0: 5}}, "nobody": {"nobody": {0: 0}}}.items():
        with pytest.raises(ValueError, match=reason):
            start(folder / reason, maps)


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rpc")
    with Ranks(2, npu={}) as ranks:
        ranks.run(start_with_bad_maps, folder)
        ranks.run(start, folder / "store", {"other": {0: 1}})
        yield ranks
        ranks.run(rpc.shutdown)
        assert ranks.exit_statuses() == [0, 0]


def square(tensor, plain):
    return str(tensor.device), tensor * tensor, plain + 1


def calls_follow_the_map():
    tensor = torch.arange(3.0, device="npu:0")
    there, squared, plain = rpc.rpc_sync("other", square, (tensor, torch.ones(1)))
    assert (there, squared.device, squared.tolist()) == ("npu:1", tensor.device, [0, 1, 4])
    assert plain.is_cpu and plain.item() == 2
    added = rpc.rpc_async("other", torch.add, (tensor, 1)).wait()
    fetched = rpc.remote("other", torch.add, (tensor, 1)).to_here()
    assert added.device == fetched.device == tensor.device
    assert added.tolist() == fetched.tolist() == [1, 2, 3]


def square_on_npu(tensor):
    return tensor.to("npu:1").square().cpu()


def gradients_come_back():
    tensor = torch.arange(3.0, device="npu:0").requires_grad_()
    for squared in (
        lambda: rpc.rpc_sync("other", square, (tensor, 0))[1],
        lambda: rpc.remote("other", torch.square, (tensor,)).to_here(),
        lambda: rpc.rpc_sync("other", square_on_npu, (tensor.cpu(),)),
    ):
        with autograd.context() as context:
            autograd.backward(context, [(3 * squared()).sum()])
            gradient = autograd.get_gradients(context)[tensor]
        assert gradient.device == tensor.device and gradient.tolist() == [0, 6, 12]


def make_on(device):
    return torch.ones(1, device=device)


def errors_reach_the_caller():
    with pytest.raises(RuntimeError, match="npu:1, for which the caller has no device mapping"):
        rpc.rpc_sync("other", torch.neg, (make_on("npu:1"),))
    with pytest.raises(RuntimeError, match="npu:0, for which the caller has no device mapping"):
        rpc.rpc_sync("other", make_on, ("npu:0",))
    with pytest.raises(ValueError, match="invalid literal"):
        rpc.rpc_sync("other", int, ("x",))


@pytest.mark.parametrize("case", [calls_follow_the_map, gradients_come_back, errors_reach_the_caller])
def test_rpc(workers, case):
    workers.run(case, on=[0])


def test_maps_are_one_to_one():
    chosen = options(device_maps={"other": {"npu:0": 1}})
    for bad in ({0: 2}, {1: 1}, {2: 3, 3: 3}, {"cuda:0": 0}):
        with pytest.raises(ValueError, match=r"1-to-1|npu device"):
            chosen.set_device_map("other", bad)
    assert chosen.device_maps == {"other": {torch.device("npu:0"): torch.device("npu:1")}}
    chosen.set_devices([0, "npu:1"])
    assert chosen.devices == [torch.device("npu:0"), torch.device("npu:1")]
    with pytest.raises(ValueError, match="distinct npu devices"):
        chosen.set_devices([0, "npu:0"])
