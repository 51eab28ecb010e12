"""What the two translation models have in common."""

from typing import Any

from torch import Tensor, fx, nn
from torch.nn import functional

#: The token that a decoder reads before the first word of its translation.
START = 0
#: What each layer keeps from one step of decoding to the next. In training there is none.
Cache = dict[nn.Module, Any]


class Translator(nn.Module):
    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
        """The logits of each label, given the source and the labels before it."""
        if isinstance(labels, fx.Proxy):
            # A trace is cut only where one tensor crosses, so it would leave almost one layer.
            raise fx.proxy.TraceError("its decoder takes both the encoder's output and the labels")
        is_token = attention_mask.bool()
        # Padding is a negative label. It comes last, so no real label depends on what replaces it.
        previous = functional.pad(labels[:, :-1].clamp(min=0), (1, 0), value=START)
        return self.decode(previous, self.encode(input_ids, is_token), is_token)

    def encode(self, source: Tensor, is_token: Tensor) -> Tensor:
        raise NotImplementedError

    def decode(
        self, previous: Tensor, memory: Tensor, is_token: Tensor, cache: Cache | None = None
    ) -> Tensor:
        """With a cache, `previous` is only the newest token of each translation."""
        raise NotImplementedError
