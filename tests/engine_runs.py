"""Inference that is planned as a user's study would be, and then run in this process."""

import torch
import torch.distributed as dist

from ddlbench import Study
from ddlbench.app import workflow
from ddlbench.implementations.base import trainer_class
from ddlbench.implementations.world import World
from ddlbench.worker import held_out_score, output_check, runs

KEYS = {"phase": "inference", "implementations": "onnxruntime", "device": "cpu", "repeats": 1}


class Run:
    def __init__(self, folder, **keys):
        self.folder = folder
        plan = workflow.prepare(Study(**KEYS | keys), folder)
        assert not plan.unsupported, plan.unsupported
        (self.task,) = plan.runs
        world = World(0, 1, 0, "127.0.0.1", "lo", [torch.device("cpu")], dist.HashStore())
        self.setup = runs.setup_of(self.task, world, folder)
        self.trainer = trainer_class(self.task.config.implementation)(self.setup)

    def scores(self):
        return held_out_score.figures(self.trainer, self.folder, self.task, loaders=None)

    def verdict(self, scores=None):
        return output_check.verify(self.trainer, self.folder, self.task.seed, scores or {})
