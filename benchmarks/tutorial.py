"""Training as PyTorch's tutorials teach it: a DataLoader, per-sample transforms, stock settings.

python benchmarks/tutorial.py MODEL FOLDER STEPS WARMUP      prints its samples/s
"""

import sys
import time
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from ddlbench.core.data import Model
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.workload import Workload

CIFAR, IMAGENET = DATASETS["cifar10"], DATASETS["imagenet"]
BATCH = 64
IMAGENET_TRANSFORM = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(IMAGENET.mean, IMAGENET.std),
    ]
)


class Cifar(Dataset):
    """Held and transformed as torchvision's CIFAR10 is."""

    def __init__(self, folder: Path) -> None:
        self.images = np.load(folder / "x_train.npy")
        self.labels = np.load(folder / "y_train.npy").tolist()
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(CIFAR.mean, CIFAR.std),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def main(name: str, folder: Path, steps: int, warmup: int) -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    model = Workload(Model(name), CIFAR).build(seed=0).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9, weight_decay=5e-4)
    loader = DataLoader(
        Cifar(folder), BATCH, shuffle=True, num_workers=2, pin_memory=on_gpu, drop_last=True
    )
    for step, (x, y) in enumerate(chain.from_iterable(repeat(loader))):
        if step == warmup:
            began = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        loss.item()  # The tutorials print a running loss.
        if step == warmup + steps - 1:
            break
    print(steps * BATCH / (time.perf_counter() - began))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
