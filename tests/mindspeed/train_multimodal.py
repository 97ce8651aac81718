"""MindSpeed-MM's trainer, on the samples that the test has saved."""

import torch
from mindspeed_mm.config.config_manager import ConfigManager
from mindspeed_mm.fsdp.distributed.parallel_state import get_parallel_state
from mindspeed_mm.fsdp.params.argument import Arguments
from mindspeed_mm.fsdp.train.trainer import Trainer


def own_samples(_):
    group = get_parallel_state().get_dp_group()
    return torch.load("samples.pt")[group.rank() :: group.size()]


Trainer(ConfigManager(config_class=Arguments).load_and_parse(), dataloader_provider=own_samples).train()
