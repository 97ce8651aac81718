"""`vllm serve` on loopback with a pretrained model, as docs/vllm.md starts it."""

import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers
from harness import Answer, largest_error, read_report, started
from huggingface_hub import snapshot_download

MODEL = "distilbert/distilgpt2"
EXPECTED = "npu_fused_infer_attention_score,npu_scatter_pa_kv_cache,triton"
PROMPTS = [
    "Once upon a time, there was a",
    "The capital of France is",
    "def add(a, b):",
    "In the morning I like to",
    "Water boils when",
    "The best way to learn a language is to listen to it, to read it and",
    "One, two, three,",
    "She opened the door and",
]
# The logits are near 100, where float16 has steps of 1/16.
TOLERANCE = 0.25


@pytest.fixture(scope="module")
def weights():
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def client(weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["vllm", "serve", weights, "--served-model-name", MODEL, "--host", "127.0.0.1", "--port", port]
    command += ["--dtype", "float16", "--max-model-len", 256, "--max-num-seqs", 8]
    command += ["--max-num-batched-tokens", 256, "--gpu-memory-utilization", 0.4]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", timeout=600, max_retries=0)
    with started(folder, ["--memory", "2G", "--expect", EXPECTED], command) as server:
        deadline = time.monotonic() + 1500
        while not is_ready(client):
            assert server.poll() is None and time.monotonic() < deadline, (folder / "output.txt").read_text()
            time.sleep(1)
        yield client
        server.send_signal(signal.SIGTERM)
        assert server.wait(120) == 0, (folder / "output.txt").read_text()
    calls, findings = read_report(folder)
    assert calls["graph replay"] > 0 and not [each for each in findings if each["level"] == "refused"]


def is_ready(client):
    try:
        return [model.id for model in client.models.list()] == [MODEL]
    except openai.APIConnectionError:
        return False


@pytest.fixture(scope="module")
def reference(weights):
    return transformers.AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def tokenizer(weights):
    return transformers.AutoTokenizer.from_pretrained(weights)


def stream(client, prompt, **options):
    extra = {"return_tokens_as_token_ids": True, "ignore_eos": True}
    options = {"max_tokens": 10, "temperature": 0, "logprobs": 5} | options
    chunks = client.completions.create(model=MODEL, prompt=prompt, stream=True, extra_body=extra, **options)
    return [chunk.choices[0] for chunk in chunks]


def answer_of(prompt, choices):
    def number(token):
        return int(token.removeprefix("token_id:"))

    tokens = [number(token) for choice in choices for token in choice.logprobs.tokens]
    steps = [step for choice in choices for step in choice.logprobs.top_logprobs]
    return Answer(prompt, tokens, [[(number(token), step[token]) for token in step] for step in steps], 0)


def test_a_streamed_completion(client, reference, tokenizer):
    choices = stream(client, PROMPTS[0])
    answer = answer_of(tokenizer.encode(PROMPTS[0]), choices)
    assert len(choices) > 1 and len(answer.tokens) == 10 and choices[-1].finish_reason == "length"
    assert "".join(choice.text for choice in choices) == tokenizer.decode(answer.tokens)
    assert largest_error([answer], reference) < TOLERANCE


def test_eight_clients_at_once(client, reference, tokenizer):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        streams = list(pool.map(lambda prompt: stream(client, prompt), PROMPTS))
    answers = [
        answer_of(tokenizer.encode(prompt), each) for prompt, each in zip(PROMPTS, streams, strict=True)
    ]
    assert [len(answer.tokens) for answer in answers] == [10] * 8
    assert largest_error(answers, reference) < TOLERANCE


def test_sampling_follows_its_seed_and_stays_within_the_top_k(client, tokenizer):
    def sampled(seed):
        extra = {"top_k": 3, "return_tokens_as_token_ids": True}
        reply = client.completions.create(
            model=MODEL,
            prompt=PROMPTS[0],
            max_tokens=8,
            temperature=2,
            seed=seed,
            logprobs=3,
            extra_body=extra,
        )
        return answer_of([], reply.choices)

    first, again, other = map(sampled, (1, 1, 2))
    assert first.tokens == again.tokens != other.tokens
    # The server adds the chosen token if it is not among the likeliest, which only a tie can cause.
    for token, likeliest in zip(first.tokens, first.likeliest, strict=True):
        assert dict(likeliest)[token] >= sorted(value for _, value in likeliest)[-3]
