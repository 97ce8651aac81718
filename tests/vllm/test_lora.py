"""Two LoRA adapters and the base model in one batch."""

import copy
import json

import torch
from harness import dense_model, largest_error, run_vllm
from safetensors.torch import save_file

RANK, ALPHA = 8, 16
# For each prompt in each round. None is the base model.
ADAPTERS = [[1, 2, None], [None, 2, 1]]


def adapted(folder, base, seed):
    """Saves a random adapter as peft does, and returns the model with it merged in."""
    torch.manual_seed(seed)
    model, tensors = copy.deepcopy(base), {}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            down, up = (
                torch.randn(RANK, layer.in_features) * 0.06,
                torch.randn(layer.out_features, RANK) * 0.06,
            )
            down, up = down.bfloat16(), up.bfloat16()
            tensors |= {
                f"base_model.model.{name}.lora_A.weight": down,
                f"base_model.model.{name}.lora_B.weight": up,
            }
            layer.weight.data += ALPHA / RANK * up.float() @ down.float()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-3] for name in tensors})
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return model


def with_adapters(llm, generate):
    from vllm.lora.request import LoRARequest

    for numbers in ADAPTERS:
        generate(lora_request=[n and LoRARequest(f"adapter{n}", n, f"adapter{n}") for n in numbers])


def test_each_request_gets_its_own_adapter(tmp_path):
    base = dense_model(tmp_path)
    models = {None: base} | {n: adapted(tmp_path / f"adapter{n}", base, n) for n in (1, 2)}
    engine = {"enable_lora": True, "max_loras": 2, "max_lora_rank": RANK}
    expect = ["_C_ascend::sgmv_shrink", "_C_ascend::sgmv_expand"]
    run = run_vllm(tmp_path, engine=engine, scenario=with_adapters, expect=expect)
    for numbers, answers in zip(ADAPTERS, run.rounds, strict=True):
        for number, answer in zip(numbers, answers, strict=True):
            errors = {other: largest_error([answer], model) for other, model in models.items()}
            print(errors)
            assert errors.pop(number) <= 0.1 and min(errors.values()) > 0.3
    assert run.rounds[1][1].cached_tokens > 0
