"""Studies inside a user's own allocation, on real Slurm nodes that declare four GPUs each.

The ranks are a shell script that notes what Slurm gave it. test_slurm.py has real ranks inside an
allocation.
"""

import os
import shlex
import subprocess
from collections import defaultdict
from contextlib import contextmanager

import pytest
from helpers import ask, lab_cluster, wait_for, write_study

from ddlbench import Study, notebook
from ddlbench.core import folder as folders
from ddlbench.launch.execution import execute
from ddlbench.launch.slurm import Slurm

pytestmark = [pytest.mark.slow, pytest.mark.needs("slurm")]

#: Its arguments are: WORKER rank TASK ATTEMPT.
RANK = """#!/bin/sh
echo "$SLURMD_NODENAME $CUDA_VISIBLE_DEVICES" > "$3/logs/$4/given$SLURM_PROCID"
scontrol show step "$SLURM_JOB_ID.$SLURM_STEP_ID" > "$3/logs/$4/step"
"""


@pytest.fixture(scope="module", autouse=True)
def cluster():
    memory = ["--conf=SelectTypeParameters=CR_Core_Memory", "--conf=DefMemPerCPU=1000"]
    kinds = "--conf=GresTypes=gpu,nic"
    with lab_cluster("--gpus=4", "--gpu-type=a100", "--cores=4", *memory, kinds):
        ask("scontrol", "update", "nodename=lab[1-2]", "gres=gpu:a100:4,nic:2")
        yield


@contextmanager
def inside(command, folder):
    """This process gets the variables of a shell that the command has started."""
    variables = folder / "variables"
    shell = f"env -0 > {variables}.new; mv {variables}.new {variables}; exec sleep 200"
    program, *options = shlex.split(command)
    start = (
        ["--output=/dev/null", f"--wrap={shell}"] if program == "sbatch" else ["sh", "-c", shell]
    )
    holder = subprocess.Popen([program, *options, *start], start_new_session=True)
    try:
        wait_for(variables.exists, seconds=30)
        with pytest.MonkeyPatch.context() as patch:
            for variable in variables.read_text().rstrip("\0").split("\0"):
                if variable.startswith(("SLURM", "SRUN", "CUDA")):
                    patch.setenv(*variable.split("=", 1))
            yield
    finally:
        ask("scancel", "--full", "--signal=KILL", *ask("squeue", "-h", "-o", "%i").split())
        if holder.poll() is None:
            os.killpg(holder.pid, 9)
        holder.wait()
        wait_for(lambda: not ask("squeue", "-h"))


def gpus_given(folder, keys, **site):
    """Run a study. By its runs' numbers of workers, return how many GPUs each rank could see."""
    (python := folder / "python").write_text(RANK)
    python.chmod(0o755)
    site = write_study(folder / "site.yaml", python=str(python), cores_per_gpu=1, **site)
    keys = keys | {"site": site, "steps": 2, "verify": False}
    out = folder / "out"
    plan = notebook.prepare(Study(**keys), out)
    said = []
    execute(plan, out, say=said.append)
    assert said == [f"Running inside this allocation, job {os.environ['SLURM_JOB_ID']}."]
    given = {}
    for run in plan.runs:
        reason = folders.outcome(out / run.path)["reason"]
        assert reason == "the ranks ended without leaving a result"
        by_node = defaultdict(list)
        for file in (out / run.path).glob("logs/attempt1/given*"):
            node, *gpus = file.read_text().replace(",", " ").split()
            by_node[node].append(len(gpus))
        given[run.config.workers] = sorted(by_node.values())
    return given


@pytest.mark.parametrize(
    "command",
    [
        "salloc -N2 -n8 --gpus=8",
        "salloc -N2 -n8 --gpus-per-node=a100:4",
        "salloc -N2 --cpus-per-gpu=1 --gpus=a100:8 --gpu-bind=single:1 --mem-per-gpu=1G",
        "sbatch -N2 -n8 --gpus-per-task=1",
        # The shell is itself a step, which holds one node's cores, GPUs and memory.
        "salloc -N2 -n2 -c4 --gpus-per-task=4 --mem-per-cpu=1G srun -N1 -n1 -c4",
    ],
)
def test_each_rank_sees_the_gpus_of_its_runs_ranks_on_its_node(tmp_path, workload, command):
    keys = workload | {"implementations": "ddp", "device": "cuda", "workers": [2, 8]}
    with inside(command, tmp_path):
        assert gpus_given(tmp_path, keys) == {2: [[2, 2]], 8: [[4] * 4] * 2}


def test_one_process_can_have_several_gpus(tmp_path, workload):
    keys = workload | {"implementations": "gpipe", "device": "cuda", "workers": 2, "cuts": 2}
    with inside("salloc -N2 -n8 --gpus-per-task=1", tmp_path):
        assert gpus_given(tmp_path, keys) == {2: [[2]]}


def test_a_run_on_the_cpu_starts_and_its_staged_data_is_removed_from_every_node(tmp_path, workload):
    keys = workload | {"implementations": "pytorch", "device": "cpu", "stage_data": True}
    with inside("salloc -N2 --gpus=8 --ntasks-per-gpu=1 srun -N1 -n1 --gpus=1", tmp_path):
        # Slurm chooses the node of the run's step, so either may have the copy.
        copy = f"ddlbench-{os.getuid()}-$DDLBENCH_JOB"
        setup = [f"mkdir -p {tmp_path}/{node}/{copy}-{node}" for node in ("lab1", "lab2")]
        site = {"scratch": f"{tmp_path}/$SLURMD_NODENAME", "setup": setup}
        assert gpus_given(tmp_path, keys, **site) == {1: [[0]]}
    assert list(tmp_path.glob("lab?/*")) == []


def test_a_step_keeps_the_allocations_other_resources(tmp_path, workload):
    keys = workload | {"implementations": "pytorch", "device": "cuda"}
    with inside("salloc -N2 -n8 --gres=gpu:4,nic:2", tmp_path):
        assert gpus_given(tmp_path, keys) == {1: [[1]]}
    (step,) = tmp_path.glob("out/runs/*/logs/attempt1/step")
    assert "nic:2" in step.read_text()


def test_a_sites_own_request_for_its_steps_is_left_to_it(tmp_path, workload):
    keys = workload | {"implementations": "pytorch", "device": "cuda"}
    with inside("salloc -N2 -n8 --gpus=8", tmp_path):
        options = ["--gpus-per-node=3", "--mem-per-cpu=100"]
        assert gpus_given(tmp_path, keys, srun_options=options) == {1: [[3]]}


def test_an_allocation_with_uneven_nodes_counts_as_its_smallest(tmp_path):
    with inside("salloc -N2 -n8 --gpus=6", tmp_path):
        assert "gpu:a100:2(" in ask("scontrol", "-d", "show", "job", os.environ["SLURM_JOB_ID"])
        assert Slurm().enclosing_allocation().gpus_per_node == 2
