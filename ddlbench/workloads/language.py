"""The language models. Each takes a row of token numbers and gives logits for every next token."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn

from ddlbench.core.errors import Unsupported

#: Blocks, width, heads, and the longest sequence.
DECODERS = {"gpt-tiny": (4, 128, 4, 256), "gpt2": (12, 768, 12, 1024)}


def build(name: str, length: int, vocabulary: int) -> nn.Module:
    if name == "lstm":
        return _LSTM(vocabulary)
    depth, width, heads, longest = DECODERS[name]
    if length > longest:
        raise Unsupported(f"{name} takes sequences of up to {longest} tokens, not {length}")
    model = nn.Sequential(
        OrderedDict(
            embedding=_Embedding(vocabulary, width, longest, length),
            blocks=nn.Sequential(*(_Block(width, heads) for _ in range(depth))),
            norm=nn.LayerNorm(width),
            head=nn.Linear(width, vocabulary, bias=False),  # untied, so that a pipeline can cut it
        )
    )
    for path, parameter in model.named_parameters():  # as GPT-2 starts
        if parameter.dim() == 2:
            is_residual = path.endswith(("attended.weight", "narrowed.weight"))
            nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * depth if is_residual else 1))
        elif path.endswith("bias"):
            nn.init.zeros_(parameter)
    return model


class _Embedding(nn.Module):
    def __init__(self, vocabulary: int, width: int, longest: int, length: int) -> None:
        super().__init__()
        self.tokens, self.length = nn.Embedding(vocabulary, width), length
        self.places = nn.Parameter(torch.empty(longest, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.tokens(x) + self.places[: self.length]


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.projected, self.attended = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widened, self.narrowed = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.projected(self.first_norm(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = (parts[:, :, index].transpose(1, 2) for index in range(3))
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attended(mixed.transpose(1, 2).flatten(2))
        hidden = nn.functional.gelu(self.widened(self.second_norm(x)), approximate="tanh")
        return x + self.narrowed(hidden)


class _LSTM(nn.Module):
    """MLBench's sizes, with tied weights. Every batch starts from a zero state."""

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
