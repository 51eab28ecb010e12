"""A stock training loop over a DataLoader of random tensors of ImageNet's shape, on the CPU.

python benchmarks/stock.py MODEL BATCH THREADS STEPS WARMUP      prints its samples/s

It uses nothing of ddlbench. The tensors are drawn before the clock starts, so it loses no time to
its inputs.
"""

import sys
import time

import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import get_model


def main(name: str, batch: int, threads: int, steps: int, warmup: int) -> None:
    torch.set_num_threads(threads)
    model = get_model(name)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9, weight_decay=5e-4)
    count = (warmup + steps) * batch
    samples = TensorDataset(torch.randn(count, 3, 224, 224), torch.randint(1000, [count]))
    for step, (x, y) in enumerate(DataLoader(samples, batch, shuffle=True)):
        if step == warmup:
            began = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    print(steps * batch / (time.perf_counter() - began))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
