"""Tagging sentences of different lengths: dict samples, `collate`, padding and macro F1."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

WORDS = 50
TAGS = 4
PADDING = -100


class Tagger(nn.Module):
    def __init__(self, tags: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 16)
        self.context = nn.GRU(16, 32, batch_first=True)
        self.head = nn.Linear(32, tags)

    def forward(self, words: Tensor) -> Tensor:
        """There are logits for each word. The default loss takes them as they are."""
        return self.head(self.context(self.embedding(words))[0])


def model(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    return Tagger(num_classes)


def sentence() -> dict[str, Tensor]:
    words = torch.randint(1, WORDS, (int(torch.randint(2, 20, ())),))
    return {"words": words, "labels": words % TAGS}


def collate(samples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {
        "words": pad_sequence([sample["words"] for sample in samples], batch_first=True),
        "labels": pad_sequence([sample["labels"] for sample in samples], True, PADDING),
    }


def macro_f1(logits: Tensor, labels: Tensor) -> float:
    """This is no mean over samples, so it is given the whole held-out set."""
    is_word = labels != PADDING
    predicted, wanted = logits.argmax(-1)[is_word], labels[is_word]
    scores = []
    for tag in range(TAGS):
        hits = ((predicted == tag) & (wanted == tag)).sum()
        scores.append(2 * hits / ((predicted == tag).sum() + (wanted == tag).sum()).clamp(min=1))
    return float(sum(scores) / TAGS)


def data() -> dict[str, object]:
    return {
        "train": [sentence() for _ in range(256)],
        "held_out": [sentence() for _ in range(75)],
        "collate": collate,
        "metric": macro_f1,
    }
