"""Small training scripts for the tests of the `script` implementation."""

import json
import textwrap

from helpers import benchmark

SAMPLES = 103
#: Every script begins with this. `train` notes what it has really trained on, in a file for each
#: rank, and does so before the optimiser's step, in which ddlbench may end the process.
PRELUDE = f"""
import itertools, json, os, subprocess, sys, time
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
DATA = TensorDataset(torch.randn({SAMPLES}, 6))

def join():
    dist.init_process_group("gloo")
    return DDP(nn.Linear(6, 4))

def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)

def loader(batch, data=DATA, **options):
    sampler = DistributedSampler(data, WORLD, RANK)
    return DataLoader(data, batch, sampler=sampler, **options)

def epochs(batches):
    while True:
        yield from batches

def note(samples):
    with open(f"trained{{RANK}}", "a") as file:
        print(samples, file=file)

def train(model, batches, step=None):
    step = step or sgd(model).step
    for (x,) in batches:
        model(x).square().mean().backward()
        note(len(x))
        step()
"""
WARMUP_STEPS, STEPS = 2, 12


def write_script(folder, body):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(body))
    return folder / "train.py"


def script_keys(folder, body, *arguments):
    return {
        "implementations": "script",
        "script": [str(write_script(folder / "code", body)), *arguments],
        "device": "cpu",
        "workers": 2,
        "warmup_steps": WARMUP_STEPS,
        "steps": STEPS,
        "repeats": 1,
        "stall_timeout": 90,
    }


def run_script(folder, body, *arguments, **keys):
    (run,) = benchmark(folder / "out", **script_keys(folder, body, *arguments) | keys)
    return run


def trained(folder):
    """By the script's own account, the samples of each step over all ranks."""
    files = (folder / "code").glob("trained*")
    by_rank = [list(map(int, file.read_text().split())) for file in files]
    return [sum(step) for step in zip(*by_rank, strict=True)]


#: A script that has this can note how it was started, for `seen_by`.
DESCRIBE = """
    import beside
    def describe():
        seen = {"argv": sys.argv, "cwd": os.getcwd(), "variables": dict(os.environ)}
        with open(f"seen{RANK}", "w") as file:
            json.dump(seen, file)
        print("hello from", RANK)
"""


def seen_by(folder, rank):
    return json.loads((folder / "code" / f"seen{rank}").read_text())
