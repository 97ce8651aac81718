"""The jobs that the benchmarks time. Each maker returns a function that runs one step on the device."""

import warnings
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import nn

Step = Callable[[], object]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def training_step(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor, device: str) -> Step:
    model, inputs, targets = model.to(device), inputs.to(device), targets.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> torch.Tensor:
        loss = F.cross_entropy(model(inputs).flatten(0, -2).float(), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def transformer(
    device: str,
    width: int,
    depth: int,
    batch: int,
    length: int,
    dtype: torch.dtype = torch.float32,
    compiled: bool = False,
) -> Step:
    blocks = [Block(width, max(4, width // 128)) for _ in range(depth)]
    for block in blocks if compiled else ():
        block.compile()
    model = nn.Sequential(nn.Embedding(1000, width), *blocks, nn.LayerNorm(width), nn.Linear(width, 1000))
    tokens = torch.randint(1000, (batch, length))
    return training_step(model.to(dtype), tokens, tokens.roll(1, 1), device)


def convolutional_net(device: str) -> Step:
    layers: list[nn.Module] = []
    for before, after, stride in [
        (3, 32, 1),
        (32, 32, 1),
        (32, 64, 2),
        (64, 64, 1),
        (64, 128, 2),
        (128, 128, 1),
    ]:
        layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    return training_step(model, torch.randn(32, 3, 32, 32), torch.randint(10, (32,)), device)


def generation(device: str) -> Step:
    """One more token of an ever longer text, so that no shape comes back."""
    from transformers import AutoModelForCausalLM, logging

    warnings.simplefilter("ignore", FutureWarning)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).eval()

    def tokens() -> Iterator[int]:
        while True:
            token, cache = torch.tensor([[464]], device=device), None
            for _ in range(model.config.n_positions):
                with torch.no_grad():
                    output = model(token, past_key_values=cache)
                token, cache = output.logits.argmax(-1), output.past_key_values
                yield int(token)

    return tokens().__next__


def tiny_operator(device: str) -> Step:
    x = torch.ones(16, device=device)

    def thousand_adds() -> None:
        for _ in range(1000):
            torch.add(x, x)

    return thousand_adds


WORKLOADS: dict[str, Callable[[str], Step]] = {
    "small transformer": lambda device: transformer(device, width=64, depth=2, batch=8, length=32),
    "medium transformer": lambda device: transformer(device, width=256, depth=4, batch=8, length=128),
    "convolutional net": convolutional_net,
    "distilgpt2, a token": generation,
    "1,000 tiny adds": tiny_operator,
}
GPU_WORKLOADS: dict[str, Callable[[str], Step]] = {
    "large, bfloat16": lambda device: transformer(device, 2048, 8, 8, 1024, torch.bfloat16),
    "large, compiled": lambda device: transformer(device, 2048, 8, 8, 1024, torch.bfloat16, compiled=True),
    "launch-bound": lambda device: transformer(device, 256, 4, 8, 128, torch.bfloat16),
}
