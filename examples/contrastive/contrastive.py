"""A contrastive loss. Each sample is compared with the others in its part of the batch.

Splitting the batch therefore changes the update. Such runs are measured, but not verified.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import TensorDataset


def model(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    return nn.Sequential(nn.Linear(input_shape[0], 32), nn.Tanh(), nn.Linear(32, num_classes))


def pairs(count: int) -> TensorDataset:
    """The label is the embedding of the sample's caption."""
    features = torch.randn(count, 12)
    return TensorDataset(features, normalize(features[:, :6] + features[:, 6:]))


def loss(embeddings: Tensor, captions: Tensor) -> Tensor:
    similarities = 5 * normalize(embeddings) @ captions.T
    return cross_entropy(similarities, torch.arange(len(captions), device=captions.device))


def cosine(embeddings: Tensor, captions: Tensor) -> Tensor:
    """A metric may return a value for each sample."""
    return (normalize(embeddings) * captions).sum(1)


def data() -> dict[str, object]:
    return {"train": pairs(256), "held_out": pairs(75), "loss": loss, "metric": cosine}
