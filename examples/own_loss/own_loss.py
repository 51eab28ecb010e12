"""A language model that is given its labels and returns its own loss, as Hugging Face's do."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

WORDS = 20
LENGTH = 12


class NextWord(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 16)
        self.block = nn.TransformerEncoderLayer(16, nhead=2, dim_feedforward=32, batch_first=True)
        self.head = nn.Linear(16, WORDS)

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=input_ids.device).triu(1)
        logits = self.head(self.block(self.embedding(input_ids), src_mask=future))
        loss = cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return {"loss": loss, "logits": logits}


def model(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    return NextWord()


def example() -> dict[str, Tensor]:
    """A count that starts anywhere. The prompt, whose length varies, is not trained on."""
    words = (torch.randint(WORDS, ()) + torch.arange(LENGTH)) % WORDS
    is_prompt = torch.arange(LENGTH) < torch.randint(1, LENGTH, ())
    return {"input_ids": words, "labels": words.masked_fill(is_prompt, -100)}


def data() -> dict[str, object]:
    return {"train": [example() for _ in range(256)], "held_out": [example() for _ in range(75)]}
