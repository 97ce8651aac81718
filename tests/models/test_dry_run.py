"""A dry run loads a real checkpoint without reading its large tensors."""

import sys

from transformers import LlamaConfig, LlamaForCausalLM

from support import ANYPU, run

LOADS = """
import sys, psutil, torch
from transformers import LlamaForCausalLM

def peak_and_read():
    high_water = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    return int(high_water.split()[1]) * 1024 + psutil.Process().io_counters().read_chars

def load(folder):
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).npu()
    model(torch.zeros(1, 8, dtype=torch.long).npu()).logits.sum().item()
    return model

load(sys.argv[1])
before = peak_and_read()
model = load(sys.argv[2])
print(peak_and_read() - before, torch.npu.memory_allocated())
"""


def test_from_pretrained_reads_only_small_tensors(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 1, "num_attention_heads": 8}
    for name, words in (("small", 1024), ("large", 65536)):
        LlamaForCausalLM(LlamaConfig(vocab_size=words, **sizes)).save_pretrained(tmp_path / name)
    result = run(ANYPU, "run", "--dry-run", sys.executable, "-c", LOADS, "small", "large", cwd=tmp_path)
    cost, allocated = map(int, result.stdout.split())
    assert cost < 32 << 20 and allocated > 256 << 20
