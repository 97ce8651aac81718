"""vLLM's start-up in a dry run, from the configuration of an 8 B model alone."""

import re
import sys

import pytest
import transformers
from harness import started

SIZES = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
START = """
import vllm
vllm.LLM(".", load_format="dummy", skip_tokenizer_init=True, max_model_len=8192, enforce_eager=True,
         gpu_memory_utilization=0.9)
"""
GIB = 1 << 30


def test_the_cache_of_a_large_model(tmp_path):
    config = transformers.Qwen3Config(**SIZES, **HEADS, architectures=["Qwen3ForCausalLM"], dtype="bfloat16")
    config.save_pretrained(tmp_path)
    with started(
        tmp_path, ["--dry-run"], [sys.executable, "-c", START], VLLM_ENABLE_V1_MULTIPROCESSING="0"
    ) as process:
        status = process.wait(1500)
    output = (tmp_path / "output.txt").read_text()
    assert status == 0 and "This fits" in output, output[-6000:]
    tokens = int(re.search(r"KV cache size: ([\d,]+) tokens", output)[1].replace(",", ""))
    print(f"{tokens} tokens")
    # The share that vLLM may use, less 8.19 billion weights. The rest is the activations of its trial step.
    room = 0.9 * 60.96 * GIB - 2 * 8.19e9
    assert tokens * 36 * 2 * 8 * 128 * 2 == pytest.approx(room - GIB, abs=GIB)
