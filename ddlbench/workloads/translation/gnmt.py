"""The recurrent model of Wu et al. (2016), in the form that MLBench and MLPerf give it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddlbench.workloads.translation.translator import Cache, Translator


class Size(NamedTuple):
    #: The encoder has this many, and so has the decoder.
    layers: int
    width: int
    dropout: float


SIZES = {
    "gnmt": Size(layers=4, width=1024, dropout=0.2),
    "gnmt-tiny": Size(layers=2, width=128, dropout=0.0),
}
#: Each layer of the encoder and the decoder is residual, from the third on.
_FIRST_RESIDUAL = 2
#: MLBench's weights start within this range, at this width.
_INITIAL_RANGE, _ITS_WIDTH = 0.1, 1024


class GNMT(Translator):
    def __init__(self, size: Size, vocabulary: int) -> None:
        super().__init__()
        width, later = size.width, range(1, size.layers)
        self.source_embedding = nn.Embedding(vocabulary, width)
        self.bidirectional = Bidirectional(size)
        self.encoder = nn.ModuleList(
            Recurrent(2 * width if it == 1 else width, size, it >= _FIRST_RESIDUAL) for it in later
        )
        self.target_embedding = nn.Embedding(vocabulary, width)
        self.first_decoder = Recurrent(width, size)
        self.attention = Attention(width)
        self.decoder = nn.ModuleList(
            Recurrent(2 * width, size, it >= _FIRST_RESIDUAL) for it in later
        )
        self.head = nn.Linear(width, vocabulary)
        self.target_embedding.weight = self.source_embedding.weight
        # With the same range, a narrow model's signals would be too weak for it to learn attention.
        limit = _INITIAL_RANGE * (_ITS_WIDTH / width) ** 0.5
        for name, parameter in self.named_parameters():
            if "bias" in name:
                nn.init.zeros_(parameter)
            elif parameter is not self.attention.gain:
                nn.init.uniform_(parameter, -limit, limit)

    def encode(self, source: Tensor, is_token: Tensor) -> Tensor:
        x = self.bidirectional(self.source_embedding(source), is_token)
        for layer in self.encoder:
            x = layer(x)
        return x

    def decode(
        self, previous: Tensor, memory: Tensor, is_token: Tensor, cache: Cache | None = None
    ) -> Tensor:
        x = self.first_decoder(self.target_embedding(previous), cache=cache)
        context = self.attention(x, memory, is_token, cache)
        for layer in self.decoder:
            x = layer(x, context, cache)
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self, inputs: int, size: Size, is_residual: bool = False) -> None:
        super().__init__()
        self.is_residual = is_residual
        self.dropout = nn.Dropout(size.dropout)
        self.lstm = nn.LSTM(inputs, size.width, batch_first=True)

    def forward(
        self, x: Tensor, context: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor:
        inputs = x if context is None else torch.cat([x, context], dim=2)
        output, state = self.lstm(self.dropout(inputs), None if cache is None else cache.get(self))
        if cache is not None:
            cache[self] = state
        return x + output if self.is_residual else output


class Bidirectional(nn.Module):
    """The second direction starts at each sentence's last token, and not in its padding.

    Packed sequences would do the same, but they need the lengths on the host.
    """

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.dropout = nn.Dropout(size.dropout)
        self.rightwards = nn.LSTM(size.width, size.width, batch_first=True)
        self.leftwards = nn.LSTM(size.width, size.width, batch_first=True)

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        x = self.dropout(x)
        places = torch.arange(x.shape[1], device=x.device)
        mirrored = torch.where(is_token, is_token.sum(1, keepdim=True) - 1 - places, places)
        order = mirrored[:, :, None].expand_as(x)
        leftwards = self.leftwards(x.gather(1, order))[0].gather(1, order)
        return torch.cat([self.rightwards(x)[0], leftwards], dim=2)


class Attention(nn.Module):
    """Bahdanau's additive attention, with a normalised scoring vector."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.direction = nn.Parameter(torch.empty(width))
        self.gain = nn.Parameter(torch.full((1,), width**-0.5))

    def forward(self, x: Tensor, memory: Tensor, is_token: Tensor, cache: Cache | None) -> Tensor:
        keys = cache[self] if cache and self in cache else self.key(memory)
        if cache is not None:
            cache[self] = keys
        vector = self.gain * functional.normalize(self.direction, dim=0)
        scores = torch.tanh(self.query(x)[:, :, None] + keys[:, None]) @ vector
        return scores.masked_fill(~is_token[:, None], -torch.inf).softmax(dim=2) @ memory
