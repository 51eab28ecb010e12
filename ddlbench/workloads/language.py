"""The language models. Each takes sequences of token ids, and gives logits for every next token.

The names of the layers are the keys of saved weights, so they must not change.
"""

import math
from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ddlbench.core.errors import Unsupported


class DecoderSize(NamedTuple):
    blocks: int
    width: int
    heads: int
    max_length: int


DECODERS = {
    "gpt-tiny": DecoderSize(blocks=4, width=128, heads=4, max_length=256),
    "gpt2": DecoderSize(blocks=12, width=768, heads=12, max_length=1024),
}


def build(name: str, length: int, vocabulary: int) -> nn.Module:
    if name == "lstm":
        return _LSTM(vocabulary)
    size = DECODERS[name]
    if length > size.max_length:
        raise Unsupported(f"{name} takes sequences of up to {size.max_length} tokens, not {length}")
    return decoder(size, length, vocabulary)


def decoder(size: DecoderSize, length: int, vocabulary: int) -> nn.Module:
    model = nn.Sequential(
        OrderedDict(
            embedding=_Embedding(vocabulary, size, length),
            blocks=nn.Sequential(*(DecoderBlock(size) for _ in range(size.blocks))),
            norm=nn.LayerNorm(size.width),
            # The head is not tied to the embedding, so that a pipeline can cut between them.
            head=nn.Linear(size.width, vocabulary, bias=False),
        )
    )
    _initialise_like_gpt2(model, size)
    return model


def _initialise_like_gpt2(model: nn.Module, size: DecoderSize) -> None:
    for name, parameter in model.named_parameters():
        if name.endswith(("attended.weight", "narrowed.weight")):
            # These layers add to the residual stream, so they start smaller in a deeper model.
            nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * size.blocks))
        elif parameter.dim() == 2:
            nn.init.normal_(parameter, std=0.02)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)


class _Embedding(nn.Module):
    def __init__(self, vocabulary: int, size: DecoderSize, length: int) -> None:
        super().__init__()
        self.length = length
        self.tokens = nn.Embedding(vocabulary, size.width)
        #: The position embeddings.
        self.places = nn.Parameter(torch.empty(size.max_length, size.width))

    def forward(self, x: Tensor) -> Tensor:
        return self.tokens(x) + self.places[: self.length]


class DecoderBlock(nn.Module):
    """Causal self-attention and then an MLP, each with a LayerNorm before it."""

    def __init__(self, size: DecoderSize) -> None:
        super().__init__()
        width = size.width
        self.heads = size.heads
        self.first_norm = nn.LayerNorm(width)
        self.second_norm = nn.LayerNorm(width)
        # These two are the input and output projections of the attention.
        self.projected = nn.Linear(width, 3 * width)
        self.attended = nn.Linear(width, width)
        # These two are the MLP.
        self.widened = nn.Linear(width, 4 * width)
        self.narrowed = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.projected(self.first_norm(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = (qkv[:, :, index].transpose(1, 2) for index in range(3))
        attention = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attended(attention.transpose(1, 2).flatten(2))
        hidden = nn.functional.gelu(self.widened(self.second_norm(x)), approximate="tanh")
        return x + self.narrowed(hidden)


class _LSTM(nn.Module):
    """It has MLBench's sizes, and tied weights. Every batch starts from a zero state."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 400)
        sizes = ((400, 1150), (1150, 1150), (1150, 400))
        self.layers = nn.ModuleList(nn.LSTM(*size, batch_first=True) for size in sizes)
        self.head = nn.Linear(400, vocabulary)
        self.head.weight = self.embedding.weight
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedding(x)
        for layer in self.layers:
            x = layer(x)[0]
        return self.head(x)
