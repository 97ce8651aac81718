"""Makes what a user's program would store, and reads it back as plain values."""

import contextlib
import subprocess
import sys

import torch

import anypu
import torch_npu

OPTIMIZERS = ["Adadelta", "Adam", "AdamP", "AdamW", "BertAdam", "Lamb", "RMSprop", "RMSpropTF", "SGD"]
REPORTED = """\
import contextlib, torch
x = torch.ones(2**20, device="npu")
for _ in range(3):
    x.lgamma()
x.double()
x.sum().item()
x.mul_(2)
with contextlib.suppress(RuntimeError), torch.npu.stream(torch.npu.Stream()):
    x.sum()
"""


@contextlib.contextmanager
def internal_formats():
    torch.npu.config.allow_internal_format = True
    try:
        yield
    finally:
        torch.npu.config.allow_internal_format = False


class Training:
    """Every part of its state changes the weights: the generator, the scaler and the optimizer."""

    def __init__(self, optimizer):
        model = torch.nn.Linear(4, 3).npu()
        extra = {"momentum": 0.9} if optimizer == "SGD" else {}
        self.parts = {
            "model": model,
            "optimizer": getattr(torch_npu.optim, f"NpuFused{optimizer}")(
                model.parameters(), lr=0.05, **extra
            ),
            "scaler": torch.npu.amp.GradScaler(init_scale=4.0, growth_interval=2),
        }

    def train(self):
        model, optimizer, scaler = self.parts.values()
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale((model(torch.rand(8, 4, device="npu")) - 1).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        return [*model.weight.flatten().tolist(), *model.bias.tolist(), scaler.get_scale()]

    def state(self):
        return {name: part.state_dict() for name, part in self.parts.items()} | {
            "rng": torch.npu.get_rng_state()
        }

    def resume(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        torch.npu.set_rng_state(state["rng"])
        return self.train()


def make_checkpoint():
    torch.manual_seed(1)
    block = torch.arange(24.0, device="npu").view(1, 2, 3, 4) / 4
    cast, formats = torch_npu.npu_format_cast, torch_npu.Format
    tensors = {
        "plain": block,
        "view": block[0, 1].t(),
        "second device": block.to("npu:1", torch.bfloat16),
        "nz": cast(block[0, 0].half(), formats.FRACTAL_NZ),
        "nz int8": cast(block[0, 1].to(torch.int8), formats.FRACTAL_NZ),
        "nc1hwc0": cast(block, formats.NC1HWC0),
        "hifloat8": anypu.HiFloat8Tensor.to_hifloat8(block.cpu() / 7),
        "scaled hifloat8": anypu.HiFloat8Tensor.to_hifloat8(block.bfloat16(), scale=3.0),
        "vendor's hifloat8": torch_npu.HiFloat8Tensor.to_hifloat8(block / 7),
    }
    generator = torch.Generator("npu").manual_seed(7)
    torch.rand(5, device="npu", generator=generator)
    runs = {name: Training(name) for name in OPTIMIZERS}
    states = {name: run.train() and run.state() for name, run in runs.items()}
    return {
        "tensors": tensors,
        "format": formats.FRACTAL_NZ,
        "generator": generator.get_state(),
        "runs": states,
    }


def _describe(tensor):
    is_plain_npu = type(tensor) is torch.Tensor and tensor.is_npu
    layout = torch_npu.get_npu_format(tensor) if is_plain_npu else type(tensor).__name__
    return f"{tensor.device} {tensor.dtype} {tuple(tensor.shape)} {tensor.stride()} {layout}"


def values_of(checkpoint):
    """Maps names to text, or to a list of numbers."""
    values = {"format": str(checkpoint["format"])}
    for name, tensor in checkpoint["tensors"].items():
        values[f"{name} kind"] = _describe(tensor)
        values[f"{name} values"] = (tensor * 1).flatten().tolist()
    generator = torch.Generator("npu").set_state(checkpoint["generator"])
    values["drawn"] = torch.rand(4, device="npu", generator=generator).tolist()
    return values | {
        f"resumed {name}": Training(name).resume(run) for name, run in checkpoint["runs"].items()
    }


def write_report(path):
    options = ["--chip", "Ascend910B3", "--memory", "1GiB", "--sanitize", "--report", str(path)]
    command = [sys.executable, "-m", "_anypu_launch", "run", *options, sys.executable, "-c", REPORTED]
    subprocess.run(command, check=True, capture_output=True, timeout=280)
