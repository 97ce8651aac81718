"""Tokens a second for distilgpt2: vLLM on npu, beside transformers' `generate` on the CPU.

Run it with vLLM's environment, which `make vllm` makes: build/vllm/bin/python bench/serving.py [BATCH...]
The two take turns, each in a process of its own. Decoding is a long answer's time less a short one's.
On a busy machine set OMP_NUM_THREADS=1, or the CPU's spinning threads flatter vLLM.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODEL = "distilbert/distilgpt2"
# "Once upon a time, there was a"
PROMPT = [7454, 2402, 257, 640, 11, 612, 373, 257]
SHORT, LONG, TURNS = 2, 26, 3
_ANSWER = "answer: "
Generate = Callable[[int, int], object]
interpreter_seconds = 0.0


def with_transformers(folder: str, _: list[int]) -> Generate:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()

    def generate(batch: int, tokens: int) -> object:
        prompts = torch.tensor([PROMPT] * batch)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **lengths)

    return generate


def time_the_interpreter() -> None:
    from anypu._integration.interpreter import launch

    original = launch._run_programs

    def timed(*arguments: Any) -> Any:
        global interpreter_seconds
        began = time.thread_time()
        try:
            return original(*arguments)
        finally:
            interpreter_seconds += time.thread_time() - began

    launch._run_programs = timed


def with_vllm(folder: str, batches: list[int]) -> Generate:
    from vllm import LLM, SamplingParams

    time_the_interpreter()
    llm = LLM(
        folder,
        dtype="float16",
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_seqs=max(batches),
        max_num_batched_tokens=128,
        gpu_memory_utilization=0.4,
        compilation_config={"cudagraph_capture_sizes": batches},
    )

    def generate(batch: int, tokens: int) -> object:
        greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        return llm.generate([{"prompt_token_ids": PROMPT}] * batch, greedy, use_tqdm=False)

    return generate


def serve_turns(generate: Generate) -> None:
    """Answers each batch size with one decoding step's seconds: elapsed, of CPU, and of the interpreter."""

    def seconds(batch: int, tokens: int) -> list[float]:
        before = time.perf_counter(), time.process_time(), interpreter_seconds
        generate(batch, tokens)
        after = time.perf_counter(), time.process_time(), interpreter_seconds
        return [end - start for start, end in zip(before, after, strict=True)]

    for line in sys.stdin:
        short, long = seconds(int(line), SHORT), seconds(int(line), LONG)
        step = [(more - less) / (LONG - SHORT) for less, more in zip(short, long, strict=True)]
        print(f"\n{_ANSWER}{json.dumps(step)}", flush=True)


def take_turn(side: "subprocess.Popen[str]", batch: int) -> list[float]:
    print(batch, file=side.stdin, flush=True)
    for line in side.stdout or ():
        if line.startswith(_ANSWER):
            return json.loads(line.removeprefix(_ANSWER))
    raise SystemExit(f"{side.args} ended")


def compare(batches: list[int], scratch: str) -> None:
    from huggingface_hub import snapshot_download

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    variables = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CACHE_ROOT": scratch,
    }
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    launchers = {
        "transformers": [sys.executable],
        "vllm": [str(Path(sys.executable).parent / "anypu"), "run", "--memory", "2G"],
    }
    sides = [
        subprocess.Popen(
            [*launcher, os.path.abspath(__file__), name, folder, *map(str, batches)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=scratch,
            env=os.environ | variables,
        )
        for name, launcher in launchers.items()
    ]
    rows = []
    for batch in batches:
        turns = [[take_turn(side, batch) for side in sides] for _ in range(1 + TURNS)][1:]
        cpu, npu = (
            [statistics.median(each) for each in zip(*side, strict=True)] for side in zip(*turns, strict=True)
        )
        rows.append(
            f"| {batch} | {batch / cpu[0]:.1f} | {batch / npu[0]:.1f} | {npu[0] / cpu[0]:.2f} "
            f"| {npu[1] / cpu[1]:.2f} | {1000 * npu[2]:.1f} ms, {npu[2] / npu[1]:.0%} of the CPU time |"
        )
    for side in sides:
        side.communicate(timeout=120)
    print(
        "| Batch | transformers, tokens/s | vLLM, tokens/s | Time ratio | CPU time ratio | Triton, a step |"
    )
    print("|--:|--:|--:|--:|--:|---|", *rows, sep="\n")


if __name__ == "__main__":
    if make := {"transformers": with_transformers, "vllm": with_vllm}.get("".join(sys.argv[1:2])):
        serve_turns(make(sys.argv[2], [int(each) for each in sys.argv[3:]]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare([int(each) for each in sys.argv[1:]] or [1, 8], scratch)
