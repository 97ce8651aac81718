"""FSDP2 on four ranks that share the GPU, against one rank. A real GPU gets 1.1 billion parameters."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from distributed.ranks import Ranks, join
from support import ON_REAL_GPU

pytestmark = pytest.mark.gpu_only
WIDTH, DEPTH, WORDS = (2048, 16, 32000) if ON_REAL_GPU else (64, 2, 100)
HEAD = 64 if ON_REAL_GPU else 8


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)])
        self.qkv, self.out = nn.Linear(WIDTH, WIDTH * 3 // 2, False), nn.Linear(WIDTH, WIDTH, False)
        self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH, False), nn.Linear(4 * WIDTH, WIDTH, False)

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(2, (-1, HEAD)).transpose(1, 2)
        q, k, v = heads.split([WIDTH // HEAD, WIDTH // HEAD // 4, WIDTH // HEAD // 4], 1)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def losses():
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    tokens = torch.randint(WORDS, (4, 65))[dist.get_rank() :: dist.get_world_size()].npu()
    with torch.device("npu"):
        layers = [Layer() for _ in range(DEPTH)]
        model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WORDS))
    for module in [*layers, model] if dist.get_world_size() > 1 else []:
        fully_shard(module)
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.02), []
    for _ in range(4):
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
    return history


def test_four_ranks_train_as_one_does(tmp_path_factory):
    histories = []
    for size in (1, 4):
        with Ranks(size, npu={}) as ranks:
            ranks.run(join, "hccl", tmp_path_factory.mktemp("job"))
            histories.append(torch.tensor(ranks.run(losses)).mean(0))
    torch.testing.assert_close(histories[1], histories[0], rtol=1e-4, atol=0)
    assert histories[0][-1] < histories[0][0]
