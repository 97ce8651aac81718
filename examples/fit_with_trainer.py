"""Trains a Llama from its configuration alone, with transformers' Trainer. It has nothing of anypu's.

anypu run --dry-run --world 8 --steps 2 examples/fit_with_trainer.py --model 8B --fsdp
"""

import argparse
import tempfile

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

SIZES = {
    "1B": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
    },
    "8B": {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
    "70B": {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    },
}
WORDS = 128256


class RandomText(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        words = torch.randint(WORDS, (self.length,))
        return {"input_ids": words, "labels": words}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SIZES, default="8B")
    parser.add_argument("--layers", type=int, help="in the place of the model's")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--fsdp", action="store_true", help="shard the weights and the optimizer's state")
    parser.add_argument("--recompute", action="store_true", help="keep only each layer's input for backward")
    options = parser.parse_args()

    sizes = SIZES[options.model] | ({"num_hidden_layers": options.layers} if options.layers else {})
    config = LlamaConfig(
        vocab_size=WORDS, num_key_value_heads=8, max_position_embeddings=options.length, **sizes
    )
    sharding = {"version": 2, "activation_checkpointing": options.recompute}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            bf16=True,
            logging_steps=1,
            disable_tqdm=True,
            gradient_checkpointing=options.recompute and not options.fsdp,
            **({"fsdp": True, "fsdp_config": sharding} if options.fsdp else {}),
        )
        Trainer(
            AutoModelForCausalLM.from_config(config), arguments, train_dataset=RandomText(options.length)
        ).train()


if __name__ == "__main__":
    main()
