"""A pretrained model's perplexity when the weights and inputs of its blocks' linear layers have 8 bits."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Conv1D

from anypu import HiFloat8Tensor, hifloat8


def scaled_e4m3(x: torch.Tensor) -> torch.Tensor:
    scale = x.abs().amax() / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


FORMATS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "bfloat16": lambda x: x.bfloat16().float(),
    "HiFloat8": lambda x: hifloat8.decode(hifloat8.encode(x)),
    "HiFloat8, scaled": lambda x: HiFloat8Tensor.to_hifloat8(x, hifloat8.fit_scale(x)).float(),
    "float8 e4m3": lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn).float(),
    "float8 e4m3, scaled": scaled_e4m3,
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, default=Path(__file__).resolve().parent.parent / "LICENSE")
    parser.add_argument("--tokens", type=int, default=256)
    options = parser.parse_args()

    text = " ".join(options.text.read_text().split())
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, truncation=True, max_length=options.tokens, return_tensors="pt").input_ids
    for name, rounded in FORMATS.items():
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        for layer in model.base_model.modules():
            if isinstance(layer, torch.nn.Linear | Conv1D):
                layer.weight.data = rounded(layer.weight)
                layer.register_forward_pre_hook(lambda _, inputs, rounded=rounded: rounded(inputs[0]))
        print(f"{name:<22}{model(tokens, labels=tokens).loss.exp():8.2f}", flush=True)


if __name__ == "__main__":
    main()
