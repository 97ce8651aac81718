"""W8A8 checkpoints in the vendor's format, against the same quantization simulated in float32."""

import json

import pytest
import torch
import transformers
from harness import SIZES, assert_agrees, random_prompts, run_vllm, tiny_model
from safetensors.torch import load_file, save_file
from test_experts import expert_model

STATIC, DYNAMIC = "W8A8", "W8A8_DYNAMIC"
FUSED_EXPERTS = "_C_ascend::grouped_matmul_swiglu_quant_weight_nz"


class Simulated(torch.nn.Module):
    """A linear layer of int8. It is static if the largest input is given, and otherwise dynamic."""

    def __init__(self, weight, peak=None):
        super().__init__()
        self.dtype = weight.dtype
        self.scale = (weight.float().abs().amax(1) / 127).to(self.dtype).float()
        self.codes = (weight.float() / self.scale[:, None]).round().clamp(-127, 127)
        # Large inputs saturate, unlike the plain model's. A power of two has an exact reciprocal.
        self.input_scale = None if peak is None else 2 ** (peak / 400).log2().round()
        self.offset = 0 if peak is None else 5

    def forward(self, x):
        step = x.abs().amax(-1, keepdim=True) / 127 if self.input_scale is None else self.input_scale
        codes = (x / step + self.offset).round().clamp(-128, 127)
        return (codes - self.offset) @ self.codes.T * self.scale * step

    def stored(self):
        scale = self.scale[:, None].to(self.dtype)
        tensors = {"weight": self.codes.to(torch.int8), "weight_scale": scale, "weight_offset": scale * 0}
        if self.input_scale is None:
            return tensors
        both = self.scale * self.input_scale
        return tensors | {
            "input_scale": self.input_scale.to(self.dtype).view(1),
            "input_offset": torch.tensor([self.offset], dtype=torch.int8),
            "quant_bias": (-self.offset * self.codes.sum(1)).int(),
            # A checkpoint of float16 holds the scales' bits.
            "deq_scale": both.view(torch.int32).long() if self.dtype == torch.float16 else both,
        }


class SimulatedExperts(torch.nn.Module):
    def __init__(self, projections):
        super().__init__()
        self.projections = projections

    def forward(self, x, chosen, weights):
        each = [down(torch.nn.functional.silu(gate(x)) * up(x)) for gate, up, down in self.projections]
        return (torch.stack(each, 1)[torch.arange(len(x))[:, None], chosen] * weights[..., None]).sum(1)


def largest_inputs(model):
    peaks = {}
    hooks = [
        module.register_forward_pre_hook(
            lambda _, given, name=name: peaks.update({name: given[0].abs().max()})
        )
        for name, module in model.named_modules()
        if name.endswith("_proj")
    ]
    with torch.no_grad():
        model(torch.tensor(random_prompts(200)))
    for hook in hooks:
        hook.remove()
    return peaks


def quantize(folder, model, scheme):
    """Rewrites the checkpoint and the model. Experts are dynamic, since vllm-ascend has no static ones."""
    peaks = largest_inputs(model) if scheme == STATIC else {}
    tensors = load_file(folder / "model.safetensors")
    description = dict.fromkeys(tensors, "FLOAT")
    names = [key.removesuffix(".weight") for key in tensors if key.endswith("_proj.weight")]
    layers = {name: Simulated(tensors[f"{name}.weight"], peaks.get(name)) for name in names}
    for name, layer in layers.items():
        for part, tensor in layer.stored().items():
            tensors[f"{name}.{part}"] = tensor
            description[f"{name}.{part}"] = STATIC if name in peaks else DYNAMIC
        if ".experts." not in name:
            model.set_submodule(name, layer)
    for name in {name.rsplit(".", 2)[0] for name in names if ".experts." in name}:
        projections = [
            [layers[f"{name}.{expert}.{part}_proj"] for part in ("gate", "up", "down")]
            for expert in range(model.config.num_experts)
        ]
        model.set_submodule(name, SimulatedExperts(projections))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    return model


def dense_model(folder, dtype):
    return tiny_model(folder, transformers.Qwen3Config(**SIZES, head_dim=128), dtype)


def sparse_model(folder, dtype):
    """Quantizing changes some tokens' last expert. With 6 of 8, that one has little weight."""
    return expert_model(folder, dtype, num_experts=8, num_experts_per_tok=6)


@pytest.mark.parametrize(
    ("model", "scheme", "dtype", "mode", "expect"),
    [
        (dense_model, DYNAMIC, torch.bfloat16, "default", ["npu_dynamic_quant"]),
        (dense_model, STATIC, torch.float16, "eager", ["npu_quantize"]),
        (sparse_model, DYNAMIC, torch.float16, "eager", ["npu_dynamic_quant", FUSED_EXPERTS]),
        (sparse_model, STATIC, torch.bfloat16, "graphs", ["npu_quantize", FUSED_EXPERTS]),
    ],
    ids=["dense-dynamic", "dense-static", "experts-dynamic", "experts-static"],
)
def test_w8a8(tmp_path, model, scheme, dtype, mode, expect):
    reference = quantize(tmp_path, model(tmp_path, dtype=dtype), scheme)
    run = run_vllm(
        tmp_path, mode=mode, engine={"quantization": "ascend"}, expect=["npu_quant_matmul", *expect]
    )
    # Half precision moves some activations to the next integer, and the logits by up to 0.16.
    assert_agrees(run, reference, tolerance=0.2)
