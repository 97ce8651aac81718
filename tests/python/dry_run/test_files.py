"""A dry run loads no large tensor, and loses nothing that was on the disk."""

import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from support import run_on, run_plain

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

SAVES = """
    import json, os, pathlib, shutil, torch, safetensors.torch, torch.distributed.checkpoint as dcp
    state = torch.nn.Linear(1024, 1024).npu().state_dict()
    torch.save(state, "path.pt"), torch.save([1], "data.pt"), torch.save(state, "new.pt")
    with open("opened.pt", "wb") as file:
        torch.save(state, file)
    torch.save(state, "draft"), os.replace("draft", "atomic.pt")
    os.close(os.open("low.pt", os.O_WRONLY | os.O_TRUNC))
    safetensors.torch.save_file(state, "model.safetensors")
    safetensors.torch.save_file(state, "new.safetensors")
    dcp.save(state, checkpoint_id="sharded"), dcp.save(state, checkpoint_id="new-sharded")
    pathlib.Path("latest").write_text("9")
    shutil.rmtree("step-1"), shutil.move("step-2", "away"), os.remove("latest")
    with open("log", "a") as log:
        log.write("more")
    open("log", "w").close()
    os.mkdir("own"), torch.save(torch.arange(3), "own/tokens.pt")
    assert torch.load("own/tokens.pt").tolist() == [0, 1, 2]
    shutil.rmtree("own")
"""


def test_saving_keeps_every_earlier_file(tmp_path):
    names = "path.pt data.pt opened.pt atomic.pt low.pt model.safetensors"
    names += " sharded/.metadata latest step-1/a/b step-2/c"
    for name in [*names.split(), "log"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("real")
    assert "keeps 'latest' as it is" in run_on(SAVES, "--dry-run", cwd=tmp_path).stderr
    assert [name for name in names.split() if (tmp_path / name).read_text() != "real"] == []
    assert (tmp_path / "log").read_text() == "realmore" and not (tmp_path / "own").exists()
    assert torch.load(tmp_path / "data.pt.dry-run") == [1]
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "new.pt")
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load_file(tmp_path / "new.safetensors")
    assert not (tmp_path / "new-sharded" / ".metadata").exists()


OTHER_WAYS = """
    import os, pickle, shutil, tarfile, tempfile, anypu, numpy, safetensors.numpy, torch
    from os import remove
    from safetensors.torch import save_file
    from torch import save
    anypu.npu.enable(dry_run=True)
    layer = torch.nn.Linear(2, 2)
    save(layer, "early.pt"), save_file(layer.state_dict(), "early.st"), remove("early")
    safetensors.numpy.save_file({"x": numpy.ones(2)}, "numpy.st")
    tarfile.open("model.tar", "w").close()
    torch.jit.trace(layer, torch.ones(2)).save("script.pt")
    for name, flags in (("written", os.O_WRONLY), ("updated", os.O_RDWR)):
        with os.fdopen(os.open(name, flags | os.O_CREAT), "w") as file:
            file.write("d")
    with open("updated", "r+") as file:
        assert file.read() == "deal"
    os.chmod("touched", 0o600), os.link("touched", "twin"), open("touched", "w").close()
    shutil.rmtree("out"), os.makedirs("out"), open("out/old", "x").close()
    os.remove("last"), os.symlink("nowhere", "last")
    os.symlink("early", "own"), os.remove("own")
    tempfile.NamedTemporaryFile(dir=".").close()
    assert pickle.loads(pickle.dumps((os.remove, open))) == (os.remove, open)
"""


def test_other_ways_to_change_a_file(tmp_path):
    names = "early.pt early.st early numpy.st model.tar script.pt written updated touched out/old"
    (tmp_path / "out").mkdir(), (tmp_path / "out/done").touch(), (tmp_path / "last").symlink_to("out")
    for name in names.split():
        (tmp_path / name).write_text("real")
    assert "'.'" not in run_plain(OTHER_WAYS, cwd=tmp_path).stderr
    assert [name for name in names.split() if (tmp_path / name).read_text() != "real"] == []
    assert (tmp_path / "last/done").exists() and not (tmp_path / "own").exists()


def test_a_copy_onto_a_kept_file_leaves_its_time_and_mode(tmp_path):
    (tmp_path / "best").write_text("real")
    before = (tmp_path / "best").stat()
    code = """
        import os, pathlib, shutil, torch
        pathlib.Path("new").write_text("made up"), os.chmod("new", 0o400), os.utime("new", (5, 5))
        shutil.copy2("new", "best")
    """
    run_on(code, "--dry-run", cwd=tmp_path)
    kept, copy = (tmp_path / "best").stat(), (tmp_path / "best.dry-run").stat()
    assert (kept.st_mtime_ns, kept.st_mode) == (before.st_mtime_ns, before.st_mode) and copy.st_mtime == 5


LOADS = """
    import psutil, torch, safetensors.torch, torch.distributed.checkpoint as dcp
    from safetensors.torch import load_file
    def load_all(prefix, state):
        for loaded in (torch.load(prefix + ".pt"), torch.load(prefix + ".pt", "npu"),
                       load_file(prefix + ".st"), load_file(prefix + ".st", "npu:0")):
            assert loaded["weight"].to(torch.bfloat16).npu().shape == state["weight"].shape
            assert loaded["step"] == 7
            yield loaded
        dcp.load(state, checkpoint_id=prefix)
        assert state["step"] == 7
    list(load_all("small", {"weight": torch.empty(1 << 20).npu(), "step": torch.tensor(0).npu()}))
    def cost():
        return psutil.Process().memory_info().rss + psutil.Process().io_counters().read_chars
    before = cost()
    kept = list(load_all("large", {"weight": torch.empty(1 << 24).npu(), "step": torch.tensor(0).npu()}))
    print(cost() - before)
"""


def test_loading_reads_only_small_tensors(tmp_path):
    for name, count in (("small", 1 << 20), ("large", 1 << 24)):
        state = {"weight": torch.ones(count), "step": torch.tensor(7)}
        torch.save(state, tmp_path / f"{name}.pt")
        safetensors.torch.save_file(state, tmp_path / f"{name}.st")
        dcp.save(state, checkpoint_id=tmp_path / name)
    assert int(run_on(LOADS, "--dry-run", cwd=tmp_path).stdout) < 16 << 20
