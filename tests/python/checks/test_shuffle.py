import json

import pytest

from support import ROOT, run_plain

SEEDS = [*range(20), 0, 1, 2]
# One child for each seed, forked before the device is switched on, which saves importing PyTorch each time.
DRIVER = """
    import json, os, torch, torch._dynamo, anypu
    from torch.utils.checkpoint import checkpoint

    def train():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)).npu()
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in torch.utils.data.DataLoader(torch.randn(32, 8), 8, pin_memory=True):
            checkpoint(model, batch.npu(non_blocking=True), use_reentrant=False).sum().backward()
            optimizer.step()
        return model[0].weight.sum().item()

    for seed in SEEDS:
        if os.fork() == 0:
            anypu.npu.enable(devices=2, shuffle=seed)
            from checks.corpus import PROGRAMS
            racy = ["read_before_it_is_written", "overwritten_while_it_is_read", "two_writers",
                    "event_waited_on_before_it_is_recorded", "sampling_noise_freed_without_record_stream",
                    "prefetcher_that_refills_through_numpy", "download_read_too_early"]
            wrong = {name: repr(PROGRAMS[name][0](False)) for name in racy}
            torch.npu.synchronize()
            right = {name: program(True) for name, (program, _) in PROGRAMS.items()} | {"training": train()}
            print(json.dumps({"racy": wrong, "fixed": right}), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
"""


@pytest.fixture(scope="module")
def outcomes():
    output = run_plain(DRIVER.replace("SEEDS", str(SEEDS)), PYTHONPATH=str(ROOT / "tests" / "python")).stdout
    return [json.loads(line) for line in output.splitlines()]


def test_correct_programs_give_the_same_result_under_every_seed(outcomes):
    from checks.corpus import PROGRAMS

    assert [outcome["fixed"] for outcome in outcomes] == [outcomes[0]["fixed"]] * len(SEEDS)
    for name, (program, _) in PROGRAMS.items():
        assert outcomes[0]["fixed"][name] == program(True), name


def test_a_missing_wait_gives_a_wrong_value_under_some_seed(outcomes):
    for name in outcomes[0]["racy"]:
        assert any(outcome["racy"][name] != repr(outcome["fixed"][name]) for outcome in outcomes), name


def test_the_same_seed_gives_the_same_wrong_values(outcomes):
    assert outcomes[20:] == outcomes[:3]
    assert len({str(outcome["racy"]) for outcome in outcomes}) > 3
