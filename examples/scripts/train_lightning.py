"""An ordinary Lightning script, which knows nothing of ddlbench.

python train_lightning.py --batch-size 32 --devices 2
"""

import argparse
import time

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(64, 3),
        )
        self.began = time.perf_counter()

    def training_step(self, batch):
        inputs, labels = batch
        return nn.functional.cross_entropy(self.network(inputs), labels)

    def on_train_batch_end(self, *_):
        self.print(f"step {self.global_step} at {time.perf_counter() - self.began:.4f} s")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=32, help="for each worker")
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--devices", type=int, default=1, help="on each node")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    images = torch.randn(4096, 3, 32, 32)
    dataset = TensorDataset(images, images.mean(dim=(2, 3)).argmax(dim=1))
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=arguments.devices,
        num_nodes=arguments.nodes,
        max_epochs=arguments.epochs,
        accumulate_grad_batches=arguments.accumulation,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), DataLoader(dataset, batch_size=arguments.batch_size, shuffle=True))


if __name__ == "__main__":
    main()
