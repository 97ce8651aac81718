"""Every random kernel draws from the same distribution as on the CPU."""

import pytest
import torch
import torch.nn.functional as F

SIZE = 20000
DRAWS = {
    "uniform": lambda x: x.uniform_(-2, 3),
    "normal": lambda x: x.normal_(1, 2),
    "normal of tensors": lambda x: torch.normal(x, x * 2),
    "cauchy": lambda x: x.cauchy_(),
    "exponential": lambda x: x.exponential_(2),
    "geometric": lambda x: x.geometric_(0.3),
    "log_normal": lambda x: x.log_normal_(),
    "random": lambda x: x.random_(3, 40),
    "bernoulli": lambda x: x.bernoulli_(0.3),
    "bernoulli of a tensor": lambda x: torch.bernoulli(x * 0.7),
    "poisson": lambda x: torch.poisson(x * 4),
    "binomial": lambda x: torch.binomial(x * 20, x * 0.4),
    "gamma": lambda x: torch._standard_gamma(x * 2),
    "dirichlet": lambda x: torch._sample_dirichlet(x.view(-1, 4)),
    "multinomial": lambda x: x[:9].cumsum(0).multinomial(SIZE, replacement=True),
    "randperm": lambda x: torch.randperm(SIZE + 1, device=x.device).diff(),
    "dropout": lambda x: F.dropout(x, 0.5),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "rrelu": lambda x: F.rrelu(-x, training=True),
}


@pytest.mark.parametrize("name", DRAWS)
def test_kolmogorov_smirnov_against_the_cpu(name):
    def draw(device):
        torch.manual_seed(3)
        return DRAWS[name](torch.ones(SIZE, device=device)).flatten().cpu().double()

    mine, theirs = draw("npu"), draw("cpu")
    assert torch.equal(mine, draw("npu")) and not torch.equal(mine, theirs)
    points = torch.cat([mine, theirs])
    below = [torch.searchsorted(sample.sort().values, points, right=True) / SIZE for sample in (mine, theirs)]
    # The critical value at a level of 1 in 10,000.
    assert (below[0] - below[1]).abs().max() < 2.23 * (2 / SIZE) ** 0.5
