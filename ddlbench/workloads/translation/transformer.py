"""The Transformer of Vaswani et al. (2017), with a LayerNorm before each sublayer."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddlbench.workloads.translation.translator import Cache, Translator


class Size(NamedTuple):
    #: The encoder has this many, and so has the decoder.
    layers: int
    width: int
    hidden: int
    heads: int
    dropout: float


SIZES = {
    "transformer": Size(layers=6, width=1024, hidden=4096, heads=16, dropout=0.1),
    "transformer-tiny": Size(layers=2, width=128, hidden=256, heads=4, dropout=0.0),
}


class Transformer(Translator):
    def __init__(self, size: Size, vocabulary: int) -> None:
        super().__init__()
        self.source_embedding = _Embedding(vocabulary, size)
        self.encoder = nn.ModuleList(EncoderLayer(size) for _ in range(size.layers))
        self.encoder_norm = nn.LayerNorm(size.width)
        self.target_embedding = _Embedding(vocabulary, size)
        self.decoder = nn.ModuleList(DecoderLayer(size) for _ in range(size.layers))
        self.decoder_norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, vocabulary, bias=False)
        # Each use of the shared weight has its own layer, so that pipeline stages can part them.
        self.target_embedding.weight = self.head.weight = self.source_embedding.weight
        nn.init.normal_(self.source_embedding.weight, std=size.width**-0.5)

    def encode(self, source: Tensor, is_token: Tensor) -> Tensor:
        x = self.source_embedding(source)
        for layer in self.encoder:
            x = layer(x, is_token)
        return self.encoder_norm(x)

    def decode(
        self, previous: Tensor, memory: Tensor, is_token: Tensor, cache: Cache | None = None
    ) -> Tensor:
        x = self.target_embedding(previous, cache)
        for layer in self.decoder:
            x = layer(x, memory, is_token, cache)
        return self.head(self.decoder_norm(x))


class _Embedding(nn.Module):
    """Its positions are sinusoids, so it takes sentences of any length."""

    def __init__(self, vocabulary: int, size: Size) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocabulary, size.width))
        self.dropout = nn.Dropout(size.dropout)

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        first = 0
        if cache is not None:
            first = cache.get(self, 0)
            cache[self] = first + 1
        x = functional.embedding(tokens, self.weight)
        _, length, width = x.shape
        # The angles would be too coarse in 16 bits.
        dtype = torch.promote_types(x.dtype, torch.float32)
        positions = torch.arange(first, first + length, dtype=dtype, device=x.device)
        exponents = torch.arange(0, width, 2, dtype=dtype, device=x.device) / width
        angles = positions[:, None] / 10_000**exponents
        sinusoids = torch.cat([angles.sin(), angles.cos()], dim=1)
        return self.dropout(x * math.sqrt(width) + sinusoids.to(x.dtype))


class EncoderLayer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.attention = _Attention(size)
        self.mlp = _MLP(size)

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        x = x + self.attention(x, is_token=is_token)
        return x + self.mlp(x)


class DecoderLayer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.attention = _Attention(size)
        self.cross_attention = _Attention(size)
        self.mlp = _MLP(size)

    def forward(self, x: Tensor, memory: Tensor, is_token: Tensor, cache: Cache | None) -> Tensor:
        x = x + self.attention(x, cache=cache)
        x = x + self.cross_attention(x, memory, is_token, cache)
        return x + self.mlp(x)


class _Attention(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.norm = nn.LayerNorm(size.width)
        self.query = nn.Linear(size.width, size.width)
        self.key_and_value = nn.Linear(size.width, 2 * size.width)
        self.output = nn.Linear(size.width, size.width)
        self.dropout = nn.Dropout(size.dropout)

    def forward(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        is_token: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Without a memory, `x` attends to itself. Without `is_token`, it does so causally."""
        x = self.norm(x)
        kept = None if cache is None else cache.get(self)
        if memory is not None:
            key_and_value = self.key_and_value(memory) if kept is None else kept
        elif kept is None:
            key_and_value = self.key_and_value(x)
        else:
            key_and_value = torch.cat([kept, self.key_and_value(x)], dim=1)
        if cache is not None:
            cache[self] = key_and_value
        query, key, value = map(self._by_head, (self.query(x), *key_and_value.chunk(2, dim=2)))
        attended = functional.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=None if is_token is None else is_token[:, None, None, :],
            # A cache holds only earlier tokens, so the newest may see all of it.
            is_causal=is_token is None and cache is None,
        )
        return self.dropout(self.output(attended.transpose(1, 2).flatten(2)))

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)


class _MLP(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(size.width)
        self.hidden = nn.Linear(size.width, size.hidden)
        self.output = nn.Linear(size.hidden, size.width)
        self.dropout = nn.Dropout(size.dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.output(self.hidden(self.norm(x)).relu()))
