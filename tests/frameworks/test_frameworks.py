import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

DATA = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(start, start + 12) for start in range(32))]


def tiny_llama(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{"vocab_size": 64, **sizes, **changes}))


def train(model, folder, resume=None, **options):
    schedule = {"max_steps": 8, "save_steps": 4, "logging_steps": 1, "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(folder, bf16=True, report_to=[], **schedule, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=DATA)
    trainer.train(resume)
    assert {weight.device.type for weight in model.parameters()} == {"npu"}
    return trainer, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def run_tool(name, *arguments, **variables):
    tools = Path(sys.executable).parent
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", **variables}
    result = subprocess.run([tools / name, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.mark.parametrize("optimizer", ["adamw_torch_fused", "adamw_torch_npu_fused"])
def test_the_trainer_resumes_to_the_same_losses(tmp_path, optimizer):
    trainer, losses = train(tiny_llama(attention_dropout=0.1), tmp_path, optim=optimizer)
    assert losses[-1] < losses[0] - 0.3
    assert ("NpuFused" in type(trainer.optimizer.optimizer).__name__) == ("npu" in optimizer)
    _, resumed = train(
        tiny_llama(attention_dropout=0.1), tmp_path, str(tmp_path / "checkpoint-4"), optim=optimizer
    )
    assert resumed == losses


def test_lora_trains_only_its_adapters(tmp_path):
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(target_modules="all-linear"))
    frozen = model.base_model.model.lm_head.weight.clone()
    _, losses = train(model, tmp_path)
    assert losses[-1] < losses[0]
    assert_close(model.base_model.model.lm_head.weight.cpu(), frozen)


def test_an_automatic_device_map_spreads_over_two_small_devices(tmp_path):
    tiny_llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=6).save_pretrained(tmp_path)
    code = f"""
        import torch, transformers
        load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(8)[None]
        model = load({str(tmp_path)!r}, device_map="auto")
        assert {{str(weight.device) for weight in model.parameters()}} == {{"npu:0", "npu:1"}}
        torch.testing.assert_close(model(ids.npu()).logits.cpu(), load({str(tmp_path)!r})(ids).logits)
    """
    run_tool("python", "-c", textwrap.dedent(code), ANYPU_MEMORY="90MiB")


def test_accelerates_own_test_on_two_ranks(tmp_path):
    config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_NPU", "num_processes": 2}
    (tmp_path / "config.json").write_text(
        json.dumps(
            config | {"use_cpu": False, "mixed_precision": "no", "debug": False, "main_process_port": 0}
        )
    )
    output = run_tool("accelerate", "test", "--config_file", tmp_path / "config.json", OMP_NUM_THREADS="1")
    assert "Test is a success" in output and "npu:1" in output and "hccl" in output


def test_a_llamafactory_fine_tune(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.save_pretrained(tmp_path / "model")
    tiny_llama(vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")
    rows = [{"instruction": f"Count from {n}.", "input": "", "output": "one two three"} for n in range(16)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (tmp_path / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.json"}}))
    job = {"model_name_or_path": tmp_path / "model", "dataset_dir": tmp_path, "output_dir": tmp_path / "out"}
    job |= {
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "full",
        "dataset": "rows",
        "template": "default",
    }
    job |= {"max_steps": 8, "logging_steps": 1, "learning_rate": 0.01, "bf16": True, "report_to": "none"}
    (tmp_path / "job.yaml").write_text(json.dumps(job, default=str))
    output = run_tool("llamafactory-cli", "train", tmp_path / "job.yaml", ANYPU_DEVICES="1")
    history = json.loads((tmp_path / "out" / "trainer_state.json").read_text())["log_history"]
    assert "device: npu:0" in output and history[-2]["loss"] < history[0]["loss"] - 0.5
