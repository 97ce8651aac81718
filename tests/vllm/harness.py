"""Runs unmodified vLLM on npu in a child process, and compares it with transformers on the CPU."""

import contextlib
import inspect
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

ANYPU = str(Path(sys.executable).parent / "anypu")
# docs/vllm.md explains these reports.
RACING_FILES = ["vllm_ascend/patch/worker/patch_uva.py", "vllm/utils/torch_utils.py"]
VOCABULARY = 256
# For any configuration of transformers.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.06,
    "tie_word_embeddings": False,
}
ENGINE = {
    "skip_tokenizer_init": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 96,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "gpu_memory_utilization": 0.3,
}
MODES = {
    "eager": {"enforce_eager": True},
    "graphs": {
        "compilation_config": {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [4],
        }
    },
    "default": {"compilation_config": {"cudagraph_capture_sizes": [4]}},
}


def tiny_model(folder, config, dtype=torch.bfloat16):
    """Saves a random model in that dtype, and returns the same in float32."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            # Norms and biases start as constants, which would hide a mix-up of them.
            if parameter.dim() == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def dense_model(folder, **changes):
    return tiny_model(folder, transformers.Qwen3Config(**SIZES | {"head_dim": 128} | changes))


def random_prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    # For each new token, the likeliest tokens with their log-probabilities.
    likeliest: list[list[tuple[int, float]]]
    cached_tokens: int


class Run(NamedTuple):
    # One for each call of the scenario's `generate`.
    rounds: list[list[Answer]]
    # What the scenario returned.
    result: object
    # By operator, and the findings, of all processes.
    calls: Counter
    findings: list[dict]
    output: str


def environment(folder):
    """Keeps vLLM on loopback, and its files in the folder."""
    # vLLM inspects each architecture in a process of its own, unless it has done so before.
    inspected = Path(sys.prefix, "modelinfos")
    inspected.mkdir(exist_ok=True)
    (folder / "cache").mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / "cache/modelinfos").symlink_to(inspected)
    return os.environ | {
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }


@contextlib.contextmanager
def started(folder, options, command, **variables):
    """Yields `anypu run` of the command, whose output goes to output.txt. None of it outlives the block."""
    known_races = ",".join(f"race@{file}" for file in RACING_FILES)
    checks = ["--fail-on", "refused", "--sanitize", "--allow", known_races, "--report", "report.json"]
    with open(folder / "output.txt", "w") as output:
        process = subprocess.Popen(
            [ANYPU, "run", *checks, *map(str, options), *map(str, command)],
            cwd=folder,
            env=environment(folder) | variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait(60)


def read_report(folder):
    processes = json.loads((folder / "report.json").read_text())["processes"]
    calls = Counter()
    for process in processes:
        for call in process["calls"]:
            calls[call["operator"]] += call["count"]
    return calls, [finding for process in processes for finding in process["findings"]]


def twice(llm, generate):
    """The usual scenario. The second round starts from the prefix cache."""
    generate()
    generate()


def run_vllm(
    folder,
    *,
    expect,
    mode="eager",
    chip="Ascend910B3",
    ranks=1,
    engine=None,
    prompts=None,
    new_tokens=4,
    scenario=twice,
    options=(),
    variables=None,
):
    """Runs the model in the folder. It fails on a refusal or a new race, and unless `expect` ran on npu.

    `engine` has more arguments for vllm.LLM, and `options` more for `anypu run`. The longest prompt must need
    several chunks and fill a block of the cache. The scenario is a function at the top of its module. It
    runs in the child, in the folder, and its `generate` passes keywords on to `llm.generate`.
    """
    job = {
        "engine": {"model": str(folder)} | ENGINE | MODES[mode] | (engine or {}),
        "prompts": prompts or random_prompts(5, 150, 2),
        "new_tokens": new_tokens,
        "scenario": [inspect.getfile(scenario), scenario.__name__],
    }
    assert max(map(len, job["prompts"])) > job["engine"]["max_num_batched_tokens"]
    (folder / "job.json").write_text(json.dumps(job))
    expected = ",".join([*expect, "triton", *(["npugraph_ex::compile"] if mode == "default" else [])])
    options = ["--chip", chip, "--devices", ranks, "--memory", "1G", "--expect", expected, *options]
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (variables or {})
    with started(folder, options, [Path(__file__).with_name("engine.py")], **variables) as process:
        status = process.wait(1500)
    output = (folder / "output.txt").read_text()
    assert status == 0, f"{output[-6000:]}\nAll of it is in {folder / 'output.txt'}"
    saved = json.loads((folder / "answers.json").read_text())
    rounds = [[Answer(*answer) for answer in answers] for answers in saved["rounds"]]
    if scenario is twice:
        first, second = (sum(answer.cached_tokens for answer in answers) for answers in rounds)
        assert first == 0 < second, "the prefix cache served nothing"
    calls, findings = read_report(folder)
    assert (calls["graph replay"] > 0) == (mode != "eager")
    return Run(rounds, saved["result"], calls, findings, output)


def largest_error(answers, reference):
    """In log-probabilities, which are the logits less a constant. The reference reads vLLM's own tokens.

    A chosen token counts by how far it lies below the reference's best, so a near tie passes.
    """
    errors = []
    for answer in answers:
        with torch.no_grad():
            logits = reference(torch.tensor([answer.prompt + answer.tokens[:-1]])).logits[0]
        expected = logits[len(answer.prompt) - 1 :].float().log_softmax(-1)
        for row, token, likeliest in zip(expected, answer.tokens, answer.likeliest, strict=True):
            errors += [row.max() - row[token], *(abs(row[each] - value) for each, value in likeliest)]
    return torch.stack(errors).max().item()


def assert_agrees(run, reference, tolerance=0.1):
    error = largest_error([answer for answers in run.rounds for answer in answers], reference)
    print(f"largest error: {error:.4f}")
    assert error <= tolerance
