"""What several test files share: a tiny workload, and ways to run studies and commands."""

import atexit
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml

from ddlbench import Study, notebook
from ddlbench.analysis.results import rows
from ddlbench.launch import execution

ROOT = Path(__file__).parents[1]
DDLBENCH = [sys.executable, "-m", "ddlbench"]
#: `make test` puts a second build of Horovod here.
HOROVOD_WITH_MPI = Path(sys.prefix, "horovod-mpi")
# Both are prime, so that no batch size or number of workers divides them.
TRAIN = 53
HELD_OUT = 37

# Many short processes import ddlbench. Without cached bytecode, each would compile it again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
#: The environment before any test has changed it.
_FIRST_ENVIRONMENT = dict(os.environ)

MODELS = """
import os, signal, time
import torch
from torch import nn

def mlp(shape, classes):
    return nn.Sequential(
        nn.Linear(shape[0], 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, classes)
    )

class Fault(nn.Module):
    '''At its third step, the last rank does what the file FAULT beside this one says.'''
    calls = 0

    def forward(self, x):
        order = os.path.join(os.path.dirname(__file__), "FAULT")
        self.calls = self.calls + self.training
        is_last = os.environ.get("RANK") == str(int(os.environ.get("WORLD_SIZE", 0)) - 1)
        if is_last and self.training and self.calls == 3 and os.path.exists(order):
            with open(order + ".time", "w") as file:
                file.write(str(time.time()))
            exec(open(order).read())
        return x

def faulty(shape, classes):
    model = mlp(shape, classes).append(Fault())
    model[-1].calls = 0
    return model
"""


def write_workload(folder, factory="mlp"):
    """Write a tiny dataset and a model file. Return the keys of a study that uses them."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(TRAIN + HELD_OUT, 6)).astype(np.float32)
    y = x[:, :3].argmax(axis=1)
    arrays = {"x_train": x[:TRAIN], "y_train": y[:TRAIN], "x_test": x[TRAIN:], "y_test": y[TRAIN:]}
    np.savez(folder / "points.npz", **arrays)
    (folder / "net.py").write_text(MODELS)
    keys = {"models": f"{folder}/net.py:{factory}", "datasets": f"{folder}/points.npz"}
    return keys | {"device": "cpu", "batch_size": 10, "repeats": 1, "breakdown": False}


def benchmark(out, *, fork=True, **keys):
    """Run a study through the real launcher and worker, without the notebooks around it.

    Ranks on the CPU are forked, which is much faster than starting them. Pass `fork=False` to test
    their start-up or their memory. A study whose model has a fault waiting is never forked.
    """
    can_fork = fork and keys.get("device") == "cpu" and not _has_fault_waiting(keys)
    with forked_ranks() if can_fork else nullcontext():
        notebook.benchmark(Study(**keys), out)
    return rows(out)


def _has_fault_waiting(keys):
    file, _, factory = str(keys.get("models")).rpartition(":")
    return factory == "faulty" and Path(file).with_name("FAULT").exists()


@contextmanager
def forked_ranks():
    """Ranks that are started from within this block, however indirectly, come from a fork server.

    One that needs another Python, container, network or PYTHONPATH still starts as usual.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDLBENCH_TEST_FORK_SERVER", _fork_server())
        patch.setenv("PYTHONPATH", _path_with_fork_hook(os.environ))
        yield


def _path_with_fork_hook(environment):
    folders = [str(ROOT / "tests" / "forking")]
    if existing := environment.get("PYTHONPATH"):
        folders.append(existing)
    return os.pathsep.join(folders)


@cache
def _fork_server():
    """Start the server, which lasts as long as this process. Return the path of its socket."""
    folder = tempfile.mkdtemp(prefix="ddlbench-fork-")
    address = f"{folder}/socket"
    environment = _FIRST_ENVIRONMENT | {
        "PYTHONPATH": _path_with_fork_hook(_FIRST_ENVIRONMENT),
        # The supervisor sets these for its ranks.
        "PYTHONFAULTHANDLER": "1",
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
    }
    # The socket is made here, so that ranks can wait on it while the server imports torch.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-m", "fork_server", str(listener.fileno())],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )

    @atexit.register
    def stop():
        server.kill()
        server.communicate()
        shutil.rmtree(folder)

    return address


def serial_weights(build, loss_of, steps, **sgd):
    """Plain PyTorch, from the seed of a study's first repeat: the weights before and after."""
    torch.manual_seed(0)
    model = build()
    model.train()
    initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), **sgd)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return initial, model.state_dict()


def share_of_update(weights, initial, expected):
    """How far the weights are from those expected, as a share of all that training changed."""

    def distance(state):
        numbers = {name: it for name, it in expected.items() if it.dtype != torch.bool}
        return sum(float((state[name] - it).abs().square().sum()) for name, it in numbers.items())

    return (distance(weights) / distance(initial)) ** 0.5


def files_in(folder):
    """The content and the time of every file, to show that nothing has been written."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def write_study(path, **keys):
    path.write_text(yaml.safe_dump(keys))
    return path


def ddlbench(*arguments, **options):
    return subprocess.run(
        [*DDLBENCH, *map(str, arguments)], capture_output=True, text=True, **options
    )


def restore_signals():
    """For a new process: tests that run in the background, or under nohup, ignore these."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def start_ddlbench(*arguments, **options):
    """In a session of its own, and with signals as a terminal's shell leaves them."""
    return subprocess.Popen(
        [*DDLBENCH, *map(str, arguments)],
        start_new_session=True,
        preexec_fn=restore_signals,
        **options,
    )


@contextmanager
def lab_cluster(*options):
    """A real Slurm cluster, which this process and its children talk to."""
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        command = [sys.executable, ROOT / "slurm" / "lab.py"]
        subprocess.run([*command, "start", name, *options], check=True)
        patch.setenv("SLURM_CONF", f"{name}/slurm.conf")
        patch.setenv("PATH", f"{name}/bin:{os.environ['PATH']}:/usr/sbin")
        try:
            yield Path(name)
        finally:
            subprocess.run([*command, "stop", name], check=True)
        assert processes_in(Path(name, "state")) == []


@contextmanager
def partition_in_state(state):
    """The lab takes jobs but starts none while it is `down`, and takes none while `inactive`."""
    ask("scontrol", "update", "partition=lab", f"state={state}")
    try:
        yield
    finally:
        ask("scontrol", "update", "partition=lab", "state=up")


@contextmanager
def jobs_that_end_at_once():
    """Whatever this process detaches has ended by the time that it first looks at the queue."""
    look = execution.drop_hopeless_jobs

    def look_late(queue):
        wait_for(lambda: not ask("squeue", "-h"))
        look(queue)

    with forked_ranks(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(execution, "drop_hopeless_jobs", look_late)
        yield


def ask(*command):
    return subprocess.check_output(list(map(str, command)), text=True).strip()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def processes_in(folder):
    """Every job's script, supervisor, rank and loader works in the study folder."""
    everyone = psutil.process_iter(["cwd", "cmdline"])
    return [p.info["cmdline"] for p in everyone if p.info["cwd"] == str(folder)]
