"""The training tasks of `make quality`."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from examples.batches import IGNORED_LABEL, Collator
from examples.language import TinyLM, Windows, reference_manual

Batch = dict[str, Tensor]
COLLATE = Collator("cpu")
RARE = 20
"""A rare token occurs at most so often in the whole text."""


class Task(NamedTuple):
    model: nn.Module
    batch: Callable[[int], Batch]
    held_out: list[Batch]
    rare: Sequence[Batch] = ()
    """The held-out batches again, with only the rare tokens to predict."""


def _rare(tokens: Sequence[int], batches: list[Batch]) -> list[Batch]:
    common = torch.tensor([token for token, count in Counter(tokens).items() if count > RARE])
    labels = [batch["labels"] for batch in batches]
    return [
        {**batch, "labels": each.masked_fill(torch.isin(each, common), IGNORED_LABEL)}
        for batch, each in zip(batches, labels, strict=True)
    ]


def small_language_model(seed: int) -> Task:
    text = Windows(reference_manual().encode(), COLLATE, 4)
    held_out = Windows(text.tokens, COLLATE).held_out(48)
    return Task(TinyLM(64), lambda step: text.training(step, seed), held_out)


def word_model(seed: int) -> Task:
    """The small model over those of GPT-2's tokens that the text has, of which most are rare."""
    ids, tokens = torch.tensor(_tokens("distilbert/distilgpt2")).unique(return_inverse=True)
    text = Windows(tokens.tolist(), COLLATE, size=4)
    model, held_out = TinyLM(64, len(ids)), Windows(text.tokens, COLLATE).held_out(24)
    return Task(
        model, lambda step: text.training(step, seed), held_out, _rare(text.tokens, held_out)
    )


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)),
        )

    def forward(self, pixels: Tensor, labels: Tensor) -> Batch:
        logits = self.layers(pixels.view(-1, 1, 8, 8))
        return {"loss": nn.functional.cross_entropy(logits, labels)}


def digits(seed: int) -> Task:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    examples = [
        {"pixels": image / 16, "labels": label} for image, label in zip(images, labels, strict=True)
    ]
    training = [example for index, example in enumerate(examples) if index % 4]

    def batch(step: int) -> Batch:
        return COLLATE(random.Random(f"{seed}/{step}").sample(training, 32))

    return Task(Classifier(), batch, [COLLATE(examples[::4])])


@cache
def _tokens(model: str) -> list[int]:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)(reference_manual(), verbose=False)["input_ids"]


def distilgpt2(seed: int) -> Task:
    from transformers import AutoModelForCausalLM

    text = Windows(_tokens("distilbert/distilgpt2"), COLLATE, size=1)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    held_out = Windows(text.tokens, COLLATE, size=8).held_out(4)
    rare = _rare(text.tokens, held_out)
    return Task(model.train(), lambda step: text.training(step, seed), held_out, rare)


def t5_small(seed: int) -> Task:
    """From the first three quarters of a window, predict the last."""
    from transformers import AutoModelForSeq2SeqLM

    def split(batch: Batch) -> Batch:
        return {
            "input_ids": batch["input_ids"][:, :48],
            "labels": batch["labels"][:, 48:].contiguous(),
        }

    text = Windows(_tokens("google-t5/t5-small"), COLLATE, size=2)
    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small", dtype=torch.float32)
    held_out = [split(batch) for batch in Windows(text.tokens, COLLATE, size=16).held_out(4)]
    return Task(model.train(), lambda step: split(text.training(step, seed)), held_out)
