"""The models and the data of test_cuda_path.py. They are tiny, as the stand-in is slow."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def convolutional(shape, classes):
    """Cuts at 3, 5 and 8 give four stages that all have weights. It has two blocks."""
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(shape[0], 4, 4, stride=4), nn.BatchNorm2d(4), nn.Tanh()),
        nn.Sequential(nn.Conv2d(4, 4, 2, stride=2), nn.Tanh()),
        nn.Conv2d(4, 4, 2, stride=2),
        nn.Dropout(0.1),
        nn.Flatten(),
        nn.Linear(16, classes),
    )


def wide(shape, classes):
    """Its convolution is large enough for PowerSGD to factorise."""
    layers = nn.Conv2d(shape[0], 16, 8, stride=8), nn.Tanh(), nn.Dropout(0.1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16 * 16, classes))


class Recurrent(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.head = nn.Linear(8, classes)
        self.lstm.register_forward_hook(_check_type)
        self.gru.register_forward_hook(_check_type)

    def forward(self, x):
        x, _ = self.lstm(self.embedding(x))
        x, _ = self.gru(x)
        return self.head(x)


def _check_type(layer, inputs, outputs):
    """Stop if the layer has computed in a type that the study did not ask for."""
    if torch.is_autocast_enabled("cuda"):
        dtype = outputs[0].dtype
        assert dtype == torch.get_autocast_dtype("cuda"), f"the {layer.mode} ran in {dtype}"


def recurrent(shape, classes):
    return Recurrent(classes)


def tagger(shape, classes):
    return nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, classes))


def padded_sentences():
    """Loader processes read them. Padding is not scored, so each part of a batch has a weight."""

    def sentences(count, seed):
        generator = torch.Generator().manual_seed(seed)
        words = torch.randint(1, 20, (count, 6), generator=generator)
        is_padding = torch.arange(6) >= torch.randint(1, 7, (count, 1), generator=generator)
        labels = (words % 4).masked_fill(is_padding, -100)
        return TensorDataset(words.masked_fill(is_padding, 0), labels)

    return sentences(40, seed=1), sentences(13, seed=2)
