"""The workload's answers about batches, losses and scores, and the trainers' released hooks."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from ddlbench.core.config import Config
from ddlbench.core.data import Data, Model
from ddlbench.implementations.base import Setup
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.implementations.world import World
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.catalog import DATASETS, TEXT
from ddlbench.workloads.metrics import Tally
from ddlbench.workloads.workload import Workload

CLASSIFICATION = Workload(Model("net"), Data("noise", [4], 3, 100, 7, "", "plain"))
LANGUAGE = Workload(Model("net"), TEXT.in_sequences(5))


def test_the_losses_of_unequal_microbatches_add_up_to_that_of_the_batch():
    logits, labels = torch.randn(7, 3), torch.randint(3, [7])
    microbatches = CLASSIFICATION.split(Batch(logits, labels, size=7), [4, 2, 1])
    assert [CLASSIFICATION.count(part.inputs) for part in microbatches] == [4, 2, 1]
    losses = [CLASSIFICATION.loss(part.inputs, part.labels) for part in microbatches]
    total = sum(loss.sum for loss in losses)
    mean = total / sum(loss.weight for loss in losses)
    torch.testing.assert_close(mean, cross_entropy(logits, labels))
    torch.testing.assert_close(total, cross_entropy(logits, labels, reduction="sum"))


def test_a_model_that_guesses_has_the_perplexity_of_the_vocabulary():
    tallies = [
        LANGUAGE.metric.tally(torch.zeros(samples, 5, 11), torch.randint(11, [samples, 5]), samples)
        for samples in (3, 1)
    ]
    scores = LANGUAGE.metric.scores(Tally.total(tallies))
    assert scores["perplexity"] == scores["score"] == pytest.approx(11)
    assert (scores["eval_samples"], scores["eval_loss"]) == (4, pytest.approx(math.log(11)))
    assert "accuracy" not in scores


def test_a_plug_in_can_still_override_pieces():
    """The rank is not the first of its world, so this also tests `Setup.on_one_device`."""
    sizes = []

    class Released(PyTorch):
        def pieces(self, batch):
            for inputs, labels, is_last in super().pieces(batch):
                sizes.append(len(inputs))
                yield inputs, labels, is_last

    config = Config(
        implementation="pytorch", workers=1, workers_per_node=1, batch_size=5, accumulation=2
    )
    workload = Workload(Model("lenet"), DATASETS["mnist"])
    world = World(1, 2, 0, "127.0.0.1", "lo", [torch.device("cpu")], dist.HashStore())
    trainer = Released(Setup.on_one_device(config, workload, world))
    batch = Batch(workload.example(5, "cpu"), torch.zeros(5, dtype=torch.int64), size=5)
    trainer.train(iter([batch]), on_update=lambda loss: True)
    assert sizes == trainer.rows == [3, 2]
