"""A small language model, its text, and what training any language model takes."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .batches import Collator

CONTEXT = 64


def reference_manual() -> str:
    """The topics of Python's `help()`, from its language reference."""
    return "\n".join(dict.fromkeys(topics.values()))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class TinyLM(nn.Module):
    """A two-layer transformer over bytes, called as a Hugging Face model is."""

    def __init__(self, width: int = 96, vocabulary: int = 256) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.1)

    def forward(
        self, input_ids: Tensor, labels: Tensor, attention_mask: Tensor
    ) -> dict[str, Tensor]:
        x = self.tokens(input_ids) + self.places.weight[: input_ids.shape[1]]
        logits = self.head(self.norm(self.blocks(x)))
        return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


@dataclass
class Windows:
    """Batches of windows into a text. Every tenth window's place is held out."""

    tokens: Sequence[int]
    collate: Collator
    size: int = 8
    length: int = CONTEXT

    def __post_init__(self) -> None:
        starts = range(0, len(self.tokens) - self.length + 1, self.length)
        if len(starts) < 2:
            raise ValueError(
                f"it has {len(self.tokens)} tokens, and at least {2 * self.length} are needed"
            )
        self._held_out = starts[::10]
        self._training = [start for index, start in enumerate(starts) if index % 10]

    def _batch(self, starts: Sequence[int]) -> dict[str, Tensor]:
        rows = [list(self.tokens[start : start + self.length]) for start in starts]
        return self.collate([{"input_ids": row, "labels": row} for row in rows])

    def training(self, step: int, seed: int = 0) -> dict[str, Tensor]:
        """The same batch whenever it is asked for."""
        return self._batch(random.Random(f"{seed}/{step}").choices(self._training, k=self.size))

    def held_out(self, count: int) -> list[dict[str, Tensor]]:
        """Up to `count` batches, spread over the text."""
        starts = self._held_out[:: max(1, len(self._held_out) // (count * self.size))]
        firsts = range(0, max(1, len(starts) - self.size + 1), self.size)[:count]
        return [self._batch(starts[first : first + self.size]) for first in firsts]


def loss_of(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """The loss, computed in fp32 whatever the weights are: many CPUs are slow in bf16.

    The gradient of a bf16 weight is rounded to bf16.
    """
    wide = {name: p.float() for name, p in model.named_parameters() if p.dtype != torch.float32}
    return (torch.func.functional_call(model, wide, (), batch) if wide else model(**batch))["loss"]


@torch.no_grad()
def evaluate(model: nn.Module, batches: Sequence[dict[str, Tensor]]) -> float:
    training = model.training
    model.eval()
    loss = sum(float(loss_of(model, batch)) for batch in batches) / len(batches)
    model.train(training)
    return loss
