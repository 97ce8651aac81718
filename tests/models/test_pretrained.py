import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

TEXT = ["The quick brown fox jumps over the lazy dog, and then", "Streams run beside the caller"]


@pytest.fixture(scope="module")
def gpt2():
    tokenizer = AutoTokenizer.from_pretrained(
        "distilbert/distilgpt2", padding_side="left", pad_token="<|endoftext|>"
    )
    model = AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
    )
    return model, tokenizer(TEXT, padding=True, return_tensors="pt")


def on_both(model, batch, job):
    return [
        job(copy.deepcopy(model).to(device), {name: tensor.to(device) for name, tensor in batch.items()})
        for device in ("npu", "cpu")
    ]


def test_distilgpt2_generates_the_same_tokens(gpt2):
    mine, theirs = on_both(
        *gpt2, lambda model, batch: model.generate(**batch, max_new_tokens=24, do_sample=False)
    )
    assert mine.is_npu and mine.tolist() == theirs.tolist()


def test_distilgpt2_fine_tunes_to_the_same_losses(gpt2):
    def fine_tune(model, batch):
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-4), []
        for _ in range(4):
            losses.append(
                model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss
            )
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses)

    mine, theirs = on_both(*gpt2, fine_tune)
    assert theirs[-1] < theirs[0] - 1
    assert_close(mine, theirs, check_device=False)


def test_resnet_50_gives_the_same_logits_and_gradients():
    def step(model, batch):
        output = model.train()(**batch)
        output.loss.backward()
        return {"logits": output.logits, **{name: weight.grad for name, weight in model.named_parameters()}}

    torch.manual_seed(0)
    batch = {"pixel_values": torch.randn(2, 3, 96, 96), "labels": torch.tensor([1, 7])}
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    assert_close(*on_both(model, batch, step), check_device=False)
